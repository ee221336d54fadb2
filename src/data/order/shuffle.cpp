#include "data/order/shuffle.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

namespace bevatron {

/// std::mt19937, made a whole state at a time in loops that vectorise: a long run's order takes
/// billions of words.
class Twister {
 public:
  explicit Twister(uint32_t seed) {
    for (uint32_t k = 0; k < kWords; ++k) {
      state_[k] = seed;
      seed = 1812433253U * (seed ^ (seed >> 30)) + k + 1;
    }
  }

  uint32_t operator()() {
    if (next_ == kWords) refill();
    return words_[next_++];
  }

 private:
  static constexpr size_t kWords = 624;
  static constexpr size_t kShift = 397;

  void refill() {
    // The new state follows the old one, and each word depends on none nearer than 227.
#pragma omp simd safelen(16)
    for (size_t k = 0; k < kWords; ++k) {
      const uint32_t mixed = (state_[k] & 0x80000000U) | (state_[k + 1] & 0x7FFFFFFFU);
      uint32_t word = state_[k + kShift] ^ (mixed >> 1) ^ (-(mixed & 1) & 0x9908B0DFU);
      state_[k + kWords] = word;
      word ^= word >> 11;
      word ^= (word << 7) & 0x9D2C5680U;
      word ^= (word << 15) & 0xEFC60000U;
      words_[k] = word ^ (word >> 18);
    }
    std::copy_n(&state_[kWords], kWords, state_.begin());
    next_ = 0;
  }

  std::array<uint32_t, 2 * kWords> state_{};
  std::array<uint32_t, kWords> words_{};
  size_t next_ = kWords;
};

NumpyShuffler::NumpyShuffler(uint32_t seed) : generator_(std::make_unique<Twister>(seed)) {}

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
      const uint32_t partner = (*generator_)() & (~0U >> std::countl_zero(place));
      partners[drawn] = partner;
      __builtin_prefetch(&values[std::min(partner, place)], 1);
      drawn += partner <= place ? 1 : 0;
    }
    for (uint32_t k = 0; k < drawn; ++k) std::swap(values[last--], values[partners[k]]);
  }
}

std::vector<uint32_t> torch_permutation(int64_t count, uint32_t seed) {
  std::vector<uint32_t> order(count);
  fill_torch_permutation(order, seed);
  return order;
}

void fill_torch_permutation(std::span<uint32_t> order, uint32_t seed) {
  const int64_t count = std::ssize(order);
  std::iota(order.begin(), order.end(), 0U);
  Twister words(seed);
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
}

}  // namespace bevatron
