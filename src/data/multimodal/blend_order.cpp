#include "data/multimodal/blend_order.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace bevatron {
namespace {

constexpr int64_t kBlockPlaces = 4096;
constexpr uint64_t kFeistelRounds = 6;

}  // namespace

/// A Feistel network permutes the next power of 4, and is repeated until the result is in range.
int64_t shuffled_index(int64_t index, int64_t count, RandomKey key) {
  const int half = std::max(2, static_cast<int>(std::bit_width<uint64_t>(count - 1) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half) - 1;
  auto value = static_cast<uint64_t>(index);
  do {
    for (uint64_t round = 0; round < kFeistelRounds; ++round) {
      const uint64_t low = value & mask;
      value = low << half | ((value >> half ^ key.with(round).with(low).value) & mask);
    }
  } while (value >= static_cast<uint64_t>(count));
  return static_cast<int64_t>(value);
}

BlendOrder::BlendOrder(const std::vector<double>& weights, std::vector<int64_t> sizes,
                       RandomKey key, std::vector<SourceStart> starts)
    : bounds_(weights.size()),
      sizes_(std::move(sizes)),
      starts_(std::move(starts)),
      key_(key),
      source_key_(key.with("source")),
      draws_before_(sizes_.size()) {
  std::partial_sum(weights.begin(), weights.end(), bounds_.begin());
  while (starts_.size() < sizes_.size()) starts_.push_back({starts_.size()});
}

size_t BlendOrder::source_for(RandomKey draw) const {
  const double point = static_cast<double>(draw.value >> 11) * 0x1p-53 * bounds_.back();
  return std::upper_bound(bounds_.begin(), bounds_.end() - 1, point) - bounds_.begin();
}

int64_t BlendOrder::earlier_draws(size_t source, int64_t place) const {
  const int64_t sources = std::ssize(sizes_);
  if (sources == 1) return place;
  const int64_t block = place / kBlockPlaces;
  int64_t draws = 0;
  {
    const std::scoped_lock lock(mutex_);
    for (int64_t known = std::ssize(draws_before_) / sources - 1; known < block; ++known) {
      std::vector<int64_t> next(draws_before_.end() - sources, draws_before_.end());
      for (int64_t at = known * kBlockPlaces; at < (known + 1) * kBlockPlaces; ++at) {
        ++next[source_for(source_key_.with(at))];
      }
      draws_before_.insert(draws_before_.end(), next.begin(), next.end());
    }
    draws = draws_before_[block * sources + source];
  }
  for (int64_t at = block * kBlockPlaces; at < place; ++at) {
    draws += source_for(source_key_.with(at)) == source ? 1 : 0;
  }
  return draws;
}

BlendPick BlendOrder::at(int64_t place) const {
  const size_t source = source_for(source_key_.with(place));
  const int64_t turn = starts_[source].turns + earlier_draws(source, place);
  const int64_t size = sizes_[source];
  const RandomKey pass = key_.with("pass").with(starts_[source].shuffle).with(turn / size);
  return {source, shuffled_index(turn % size, size, pass)};
}

BlendPick BlendOrder::substitute(int64_t place, int64_t attempt) const {
  const RandomKey draw = key_.with("substitute").with(place).with(attempt);
  const size_t source = source_for(draw);
  return {source, static_cast<int64_t>(draw.with("record").value % sizes_[source])};
}

}  // namespace bevatron
