#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "data/batch_source.h"
#include "data/io/indexed_dataset.h"
#include "data/order/index_cache.h"

namespace bevatron {

/// The sequences from `begin` up to `end` of one data set: its share of a part.
struct SequenceRange {
  std::shared_ptr<const IndexedDataset> dataset;
  int64_t begin = 0;
  int64_t end = 0;
  int64_t tokens = 0;
  uint64_t lengths_fingerprint = 0;

  /// Reads the lengths to fill in the last two fields.
  static SequenceRange measure(std::shared_ptr<const IndexedDataset> dataset, int64_t begin,
                               int64_t end);
  int64_t size() const { return end - begin; }
};

/// Sequences laid end to end in some order, readable from any place. Its table is the order, then
/// the token count before every 16th sequence: much smaller than a start for each sample.
class TokenStream {
 public:
  static int64_t table_size(int64_t entries);
  /// Completes a table whose first `entries` words are sequences, counted from `range.begin`.
  static void mark_places(const SequenceRange& range, int64_t entries, std::span<uint32_t> table);

  /// `table` may go on past table_size(entries).
  TokenStream(SequenceRange range, int64_t entries, IndexTable table);

  /// The result has no row numbers.
  SampleOrigin read(int64_t place, std::span<int32_t> into) const;

 private:
  int64_t mark(int64_t number) const;

  SequenceRange range_;
  int64_t entries_;
  IndexTable table_;
};

}  // namespace bevatron
