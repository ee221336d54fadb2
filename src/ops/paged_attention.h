#pragma once

#include "ops/op.h"

// The two ops by which generation writes and reads its caches.

namespace bevatron {

/// A table of pages has a row for each slot and group. A page is kPageTokens slots, and holds those
/// of one group together.
inline constexpr int64_t kPageTokens = 32;

constexpr int64_t page_row(int64_t slot, int64_t group, int64_t groups) {
  return (slot / kPageTokens * groups + group) * kPageTokens + slot % kPageTokens;
}

/// Puts each token's row into its slot.
struct StoreInPages {
  Tensor rows;   ///< [tokens, groups * the table's columns], of the table's type.
  Tensor slots;  ///< int32 [tokens], all different.
  Tensor table;

  int64_t groups() const { return rows.cols() / table.cols(); }

  auto operands() { return std::tie(rows, slots, table); }
  OpCost cost() const { return pass_over("cache, store", rows, rows); }
  void reference() const;
  static Check check();
};

/// Where a pass's sequences have their tokens.
struct PagedSequences {
  Tensor query_offsets;  ///< int32 [sequences + 1]. A sequence's queries are its last tokens.
  Tensor lengths;        ///< int32 [sequences], in tokens.
  Tensor pages;          ///< int32 [sequences, the most that one has]

  int64_t count() const { return lengths.rows(); }
  /// For host tensors.
  int64_t slot(int64_t sequence, int64_t position) const {
    return pages.data<int32_t>(sequence)[position / kPageTokens] * kPageTokens +
           position % kPageTokens;
  }

  auto operands() { return std::tie(query_offsets, lengths, pages); }
};

/// Causal Attention to keys and values that lie in pages. On the CPU, a query's result has the same
/// bits whatever other queries come with it.
struct PagedAttention {
  Tensor query;   ///< [queries, heads * the keys' columns]
  Tensor keys;    ///< A table of pages.
  Tensor values;  ///< Another, with no more columns. It may be a view of the first.
  int64_t groups = 1;
  PagedSequences sequences;
  Tensor out;  ///< [queries, heads * the values' columns]
  double scale = 1;
  int64_t window = 0;  ///< These three are as in Attention.
  double soft_cap = 0;
  Tensor sinks;

  int64_t heads() const { return query.cols() / keys.cols(); }
  /// The first key that the query at `position` sees.
  int64_t first_seen(int64_t position) const {
    return window > 0 && position >= window ? position + 1 - window : 0;
  }

  auto operands() { return std::tie(query, keys, values, sequences, out, sinks); }
  auto indices() { return sequences.operands(); }
  OpCost cost() const;
  void reference() const;
  static Check check();
};

}  // namespace bevatron
