#include "data/order/blend_turns.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

namespace bevatron {
namespace {

/// Longer blocks need less memory, here half a byte a slot, but more time to play one again.
constexpr int64_t kSlotsPerSource = 16;
constexpr int64_t kLeastBlock = 1024;

}  // namespace

BlendTurns::BlendTurns(Setup setup)
    : weights_(std::move(setup.weights)),
      rule_(weights_),
      keeps_sources_(setup.shuffled && weights_.size() <= UINT16_MAX),
      block_slots_(std::max(kLeastBlock, kSlotsPerSource * std::ssize(weights_))),
      milestone_blocks_(std::max<int64_t>(setup.milestone_slots / block_slots_, 1)),
      cache_(std::move(setup.cache)),
      counts_{{0, std::vector<int64_t>(weights_.size())}},
      turns_(block_slots_) {}

BlendTurns::Turn BlendTurns::at(int64_t slot) const {
  const std::scoped_lock lock(mutex_);
  const int64_t block = slot / block_slots_;
  const int64_t place = slot % block_slots_;
  if (const auto kept = sources_.find(block); kept != sources_.end()) {
    const uint16_t source = kept->second[place];
    return {source, counts_.at(block)[source] +
                        std::ranges::count(std::span(kept->second).first(place), source)};
  }
  load(block);
  return turns_[place];
}

std::vector<int64_t> BlendTurns::counts_before(int64_t end) const {
  const std::scoped_lock lock(mutex_);
  load(end / block_slots_);
  std::vector<int64_t> counts = counts_.at(loaded_);
  for (int64_t k = 0; k < end % block_slots_; ++k) ++counts[turns_[k].source];
  return counts;
}

void BlendTurns::load(int64_t block) const {
  if (loaded_ == block) return;
  pass_milestone(block - block % milestone_blocks_);
  for (int64_t next = std::prev(counts_.upper_bound(block))->first; next <= block; ++next) {
    play(next);
  }
}

void BlendTurns::pass_milestone(int64_t block) const {
  if (milestones_.contains(block)) return;
  const std::string key =
      fmt::format("blend: {} weights {:016x}, counts before slot {}", weights_.size(),
                  fingerprint(std::as_bytes(std::span(weights_))), block * block_slots_);
  const IndexTable table =
      cache_.get(key, 2 * std::ssize(weights_), [&](std::span<uint32_t> words) {
        load(block - 1);
        std::memcpy(words.data(), counts_.at(block).data(), words.size_bytes());
      });
  std::vector<int64_t>& counts = counts_[block];
  counts.resize(weights_.size());
  std::memcpy(counts.data(), table.words.data(), table.words.size_bytes());
  milestones_.insert(block);
}

void BlendTurns::play(int64_t block) const {
  std::vector<int64_t> counts = counts_.at(block);
  std::vector<uint32_t> sources(block_slots_);
  rule_.play(counts, block * block_slots_, sources);
  std::ranges::transform(sources, turns_.begin(),
                         [&](uint32_t source) { return Turn{source, counts[source]++}; });
  loaded_ = block;
  counts_.try_emplace(block + 1, std::move(counts));
  if (keeps_sources_) sources_[block].assign(sources.begin(), sources.end());
}

}  // namespace bevatron
