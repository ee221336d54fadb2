#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "base/numbers.h"
#include "data/order/rows.h"
#include "data/order/shuffle.h"

namespace bevatron {
namespace {

/// A last epoch of which less than this is used is shuffled apart from the others, so that they
/// are all read in full.
constexpr double kLastEpochThreshold = 0.80;

struct EpochPlan {
  int64_t entries = 0;  ///< Sequences, over all epochs.
  int64_t rows = 0;
  // How many of each are shuffled together before the rest is.
  int64_t leading_entries = 0;
  int64_t leading_rows = 0;
};

EpochPlan plan_epochs(const SequenceRange& range, int64_t wanted, int64_t seq_length) {
  const int64_t epochs = ceil_div(wanted * seq_length + 1, range.tokens);
  const int64_t rows = (epochs * range.tokens - 1) / seq_length;
  if (rows > kMaxRows || epochs > kMaxRows / range.size()) {
    fail(
        "{} samples take {} epochs of {}, more than the 2^32 sequences or samples that can be "
        "ordered; lower --train-samples or --train-iters, or blend several data sets",
        format_count(wanted), format_count(epochs), range.dataset->prefix().string());
  }
  const int64_t entries = epochs * range.size();
  const int64_t rows_before_last = ((epochs - 1) * range.tokens - 1) / seq_length;
  const int64_t rows_per_epoch = (range.tokens - 1) / seq_length;
  const auto threshold =
      static_cast<int64_t>(kLastEpochThreshold * static_cast<double>(rows_per_epoch));
  if (epochs > 1 && wanted - rows_before_last < threshold) {
    return {entries, rows, entries - range.size(), rows_before_last};
  }
  return {entries, rows, entries, rows};
}

/// The table is a TokenStream's, then the order of the rows.
void build_table(const SequenceRange& range, const EpochPlan& plan, uint32_t seed,
                 std::span<uint32_t> table) {
  NumpyShuffler shuffler(seed);
  const auto order = table.first(plan.entries);
  for (auto epoch = order.begin(); epoch != order.end(); epoch += range.size()) {
    std::iota(epoch, epoch + range.size(), 0U);
  }
  shuffler.shuffle(order.first(plan.leading_entries));
  shuffler.shuffle(order.subspan(plan.leading_entries));
  TokenStream::mark_places(range, plan.entries, table);

  const auto rows = table.last(plan.rows);
  std::iota(rows.begin(), rows.end(), 0U);
  shuffler.shuffle(rows.first(plan.leading_rows));
  shuffler.shuffle(rows.subspan(plan.leading_rows));
}

class PackedRows final : public Rows {
 public:
  PackedRows(const SequenceRange& range, const EpochPlan& plan, const IndexTable& table)
      : stream_(range, plan.entries, table), order_(table.words.last(plan.rows)) {}

  int64_t size() const override { return std::ssize(order_); }

  SampleOrigin read(int64_t number, std::span<int32_t> row) const override {
    return as_row(number, stream_.read(order_[number % size()] * (std::ssize(row) - 1), row));
  }

 private:
  TokenStream stream_;
  std::span<const uint32_t> order_;  ///< Lies in the stream's table.
};

}  // namespace

std::unique_ptr<Rows> pack_rows(const SequenceRange& range, int64_t wanted, int64_t seq_length,
                                uint32_t seed, IndexCache& cache) {
  require(range.tokens > 0 && wanted > 0, "rows are packed from some tokens");
  const EpochPlan plan = plan_epochs(range, wanted, seq_length);
  const std::string key =
      fmt::format("packed: {} lengths {:016x}, entries {} of {}, rows {} of {}, seed {}",
                  range.size(), range.lengths_fingerprint, plan.leading_entries, plan.entries,
                  plan.leading_rows, plan.rows, seed);
  const IndexTable table =
      cache.get(key, TokenStream::table_size(plan.entries) + plan.rows,
                [&](std::span<uint32_t> words) { build_table(range, plan, seed, words); });
  return std::make_unique<PackedRows>(range, plan, table);
}

}  // namespace bevatron
