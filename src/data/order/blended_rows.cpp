#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "data/order/rows.h"

namespace bevatron {
namespace {

uint32_t most_lagging(const std::vector<double>& weights, const std::vector<double>& taken,
                      int64_t slot) {
  const auto elapsed = static_cast<double>(std::max<int64_t>(slot, 1));
  uint32_t choice = 0;
  double largest_lag = weights[0] * elapsed - taken[0];
  for (uint32_t source = 1; source < weights.size(); ++source) {
    const double lag = weights[source] * elapsed - taken[source];
    choice = lag > largest_lag ? source : choice;
    largest_lag = std::max(largest_lag, lag);
  }
  return choice;
}

// Number the rows that are taken, source after source. The table holds the number at which each
// source starts, then the number that each slot gets: one word for both source and row.
void build_table(const std::vector<double>& weights, std::span<uint32_t> table) {
  const auto starts = table.first(weights.size());
  const auto slots = table.subspan(weights.size());
  std::vector<double> taken(weights.size());
  for (int64_t slot = 0; slot < std::ssize(slots); ++slot) {
    const uint32_t choice = most_lagging(weights, taken, slot);
    slots[slot] = choice;
    taken[choice] += 1;
  }
  std::exclusive_scan(taken.begin(), taken.end(), starts.begin(), 0.0);
  std::vector<uint32_t> next(starts.begin(), starts.end());
  for (uint32_t& slot : slots) slot = next[slot]++;
}

class Blender final : public Rows {
 public:
  Blender(std::vector<std::unique_ptr<Rows>> sources, IndexTable table)
      : sources_(std::move(sources)),
        table_(std::move(table)),
        starts_(table_.words.first(sources_.size())),
        slots_(table_.words.subspan(sources_.size())) {}

  int64_t size() const override { return std::ssize(slots_); }

  SampleOrigin read(int64_t number, std::span<int32_t> row) const override {
    const uint32_t slot = slots_[number % size()];
    const int64_t source = std::ranges::upper_bound(starts_, slot) - starts_.begin() - 1;
    // A later pass reads on in each source, and so uses the rest of its epochs before repeating.
    const int64_t within = number / size() * taken(source) + (slot - starts_[source]);
    return as_row(number, sources_[source]->read(within, row));
  }

  int64_t taken(int64_t source) const {
    return (source + 1 < std::ssize(starts_) ? starts_[source + 1] : size()) - starts_[source];
  }

 private:
  std::vector<std::unique_ptr<Rows>> sources_;
  IndexTable table_;
  std::span<const uint32_t> starts_;
  std::span<const uint32_t> slots_;
};

}  // namespace

BlendedRows blend_rows(std::vector<std::unique_ptr<Rows>> sources,
                       const std::vector<double>& weights, int64_t size, IndexCache& cache) {
  require(sources.size() == weights.size() && size > 0,
          "a blend has rows, and a weight per source");
  if (size > kMaxRows) {
    fail("a blend may have 2^32 samples, not {}; lower --train-samples or --train-iters", size);
  }
  const std::string key = fmt::format("blend: {} weights {:016x}, rows {}", weights.size(),
                                      fingerprint(std::as_bytes(std::span(weights))), size);
  auto blender = std::make_unique<Blender>(
      std::move(sources),
      cache.get(key, std::ssize(weights) + size,
                [&](std::span<uint32_t> words) { build_table(weights, words); }));
  std::vector<int64_t> taken(weights.size());
  for (int64_t source = 0; source < std::ssize(taken); ++source) {
    taken[source] = blender->taken(source);
  }
  return {std::move(blender), std::move(taken)};
}

std::vector<int64_t> count_blended(const std::vector<double>& weights, int64_t count) {
  if (weights.size() == 1) return {count};
  std::vector<double> taken(weights.size());
  for (int64_t slot = 0; slot < count; ++slot) taken[most_lagging(weights, taken, slot)] += 1;
  return {taken.begin(), taken.end()};
}

}  // namespace bevatron
