// The orders of a run that has been lengthened, or given other data. Megatron has neither.

#include <mutex>

#include "data/multimodal/blend_order.h"
#include "data/order/rows.h"
#include "data/sources/data_history.h"

namespace bevatron {
namespace {

class LengthenedRows final : public Rows {
 public:
  LengthenedRows(const SequenceRange& range, int64_t planned, int64_t seq_length, uint32_t seed,
                 IndexCache& cache)
      : range_(range), seed_(seed), planned_(pack_rows(range, planned, seq_length, seed, cache)) {}

  int64_t size() const override { return planned_->size(); }

  SampleOrigin read(int64_t number, std::span<int32_t> row) const override {
    if (number < size()) return planned_->read(number, row);
    std::call_once(packed_, [&] {
      IndexCache no_cache({}, {});
      epoch_ = pack_rows(range_, 1, std::ssize(row) - 1, seed_ + 1, no_cache);
    });
    const int64_t pass = (number - size()) / epoch_->size();
    const int64_t place = (number - size()) % epoch_->size();
    const RandomKey key = RandomKey{seed_}.with("later epoch").with(pass);
    return as_row(number, epoch_->read(shuffled_index(place, epoch_->size(), key), row));
  }

 private:
  SequenceRange range_;
  uint32_t seed_;
  std::unique_ptr<Rows> planned_;
  mutable std::once_flag packed_;
  mutable std::unique_ptr<Rows> epoch_;  ///< Few runs come this far.
};

class ChainedRows final : public Rows {
 public:
  ChainedRows(std::unique_ptr<Rows> first, std::unique_ptr<Rows> rest, int64_t skipped)
      : first_(std::move(first)), rest_(std::move(rest)), skipped_(skipped) {}

  int64_t size() const override {
    return first_->size() + std::max<int64_t>(rest_->size() - skipped_, 0);
  }

  SampleOrigin read(int64_t number, std::span<int32_t> row) const override {
    return number < first_->size() ? first_->read(number, row)
                                   : rest_->read(number - first_->size() + skipped_, row);
  }

 private:
  std::unique_ptr<Rows> first_;
  std::unique_ptr<Rows> rest_;
  int64_t skipped_;
};

/// A set's rows from its place on. Where the split has since taken sequences from it, a row that
/// has any of them gives way to one of those that are left.
class RowsFromPlace final : public Rows {
 public:
  RowsFromPlace(const SetPlace& set, const SequenceRange& range, int64_t seq_length,
                IndexCache& cache)
      : first_row_(set.first_row), end_(range.end) {
    const auto seed = static_cast<uint32_t>(set.seed);
    const auto up_to = [&](int64_t end) {
      return SequenceRange::measure(range.dataset, set.begin, end);
    };
    rows_ = lengthen_rows(up_to(set.end), set.planned_rows, seq_length, seed, cache);
    if (set.cyclic) rows_ = cycle_rows(std::move(rows_), *set.cyclic);
    if (set.end > end_) substitutes_ = lengthen_rows(up_to(end_), 1, seq_length, seed + 2, cache);
  }

  int64_t size() const override { return rows_->size(); }

  SampleOrigin read(int64_t number, std::span<int32_t> row) const override {
    SampleOrigin origin = rows_->read(first_row_ + number, row);
    if (!substitutes_ || std::ranges::max(origin.sequences) < end_) return origin;
    return substitutes_->read(first_row_ + number, row);
  }

 private:
  int64_t first_row_;
  int64_t end_;
  std::unique_ptr<Rows> rows_;
  std::unique_ptr<Rows> substitutes_;
};

class RowsSinceChange final : public Rows {
 public:
  RowsSinceChange(std::unique_ptr<Rows> rows, int64_t changed_at, int64_t size)
      : rows_(std::move(rows)), changed_at_(changed_at), size_(size) {}

  int64_t size() const override { return size_; }

  SampleOrigin read(int64_t number, std::span<int32_t> row) const override {
    return as_row(number, rows_->read(std::max<int64_t>(number - changed_at_, 0), row));
  }

 private:
  std::unique_ptr<Rows> rows_;
  int64_t changed_at_;
  int64_t size_;
};

}  // namespace

std::unique_ptr<Rows> lengthen_rows(const SequenceRange& range, int64_t planned, int64_t seq_length,
                                    uint32_t seed, IndexCache& cache) {
  return std::make_unique<LengthenedRows>(range, planned, seq_length, seed, cache);
}

std::unique_ptr<Rows> chain_rows(std::unique_ptr<Rows> first, std::unique_ptr<Rows> rest,
                                 int64_t skipped) {
  return std::make_unique<ChainedRows>(std::move(first), std::move(rest), skipped);
}

std::unique_ptr<Rows> changed_rows(const DataHistory& history,
                                   const std::vector<SequenceRange>& ranges, int64_t size,
                                   int64_t seq_length, IndexCache& cache) {
  std::vector<std::unique_ptr<Rows>> sources;
  std::vector<double> weights;
  for (const SetPlace& set : history.sets) {
    if (set.weight == 0) continue;
    sources.push_back(
        std::make_unique<RowsFromPlace>(set, ranges.at(set.source), seq_length, cache));
    weights.push_back(set.weight);
  }
  std::unique_ptr<Rows> rows =
      sources.size() == 1
          ? std::move(sources.front())
          : blend_rows(std::move(sources), {.weights = weights, .cache = cache}, size);
  return std::make_unique<RowsSinceChange>(std::move(rows), history.changed_at.value(), size);
}

}  // namespace bevatron
