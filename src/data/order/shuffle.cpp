#include "data/order/shuffle.h"

#include <array>
#include <bit>
#include <numeric>
#include <random>

namespace bevatron {

struct NumpyShuffler::Generator {
  std::mt19937 words;
};

NumpyShuffler::NumpyShuffler(uint32_t seed)
    : generator_(std::make_unique<Generator>(Generator{std::mt19937(seed)})) {}

NumpyShuffler::~NumpyShuffler() = default;

void NumpyShuffler::shuffle(std::span<uint32_t> values) {
  if (values.empty()) return;
  // A large shuffle waits on memory, so partners are drawn and prefetched a block ahead of their
  // swaps. A rejected draw is overwritten rather than branched on.
  std::array<uint32_t, 128> partners{};
  for (auto last = static_cast<uint32_t>(values.size() - 1); last > 0;) {
    uint32_t drawn = 0;
    while (drawn < partners.size() && drawn < last) {
      const uint32_t place = last - drawn;
      const uint32_t partner = generator_->words() & (~0U >> std::countl_zero(place));
      partners[drawn] = partner;
      __builtin_prefetch(&values[std::min(partner, place)], 1);
      drawn += partner <= place ? 1 : 0;
    }
    for (uint32_t k = 0; k < drawn; ++k) std::swap(values[last--], values[partners[k]]);
  }
}

std::vector<uint32_t> torch_permutation(int64_t count, uint32_t seed) {
  std::vector<uint32_t> order(count);
  std::iota(order.begin(), order.end(), 0U);
  std::mt19937 words(seed);
  // Where a 32-bit draw would be visibly biased, PyTorch shuffles inside out with 64-bit draws.
  const bool inside_out = count >= UINT32_MAX / 20;
  const auto draw = [&](int64_t place) -> uint64_t {
    if (!inside_out) return place + words() % (count - place);
    const uint64_t high = words();
    return (high << 32 | words()) % (place + 1);
  };
  // As above, partners are drawn and prefetched a block ahead.
  std::array<uint64_t, 128> partners{};
  for (int64_t first = 0; first < count; first += std::ssize(partners)) {
    const int64_t drawn = std::min(std::ssize(partners), count - first);
    for (int64_t k = 0; k < drawn; ++k) {
      partners[k] = draw(first + k);
      __builtin_prefetch(&order[partners[k]], 1);
    }
    for (int64_t k = 0; k < drawn; ++k) std::swap(order[first + k], order[partners[k]]);
  }
  return order;
}

}  // namespace bevatron
