#pragma once

#include "ops/op.h"

namespace bevatron {

/// A table's rows stand for the ids from first_id on. Other ids belong to other ranks: they read
/// as zeros and their gradient is dropped.
struct RowLookup {
  Tensor table;
  Tensor ids;  ///< int32 [tokens]
  int64_t first_id = 0;

  auto operands() { return std::tie(table, ids); }
};

struct GatherRows {
  RowLookup lookup;
  Tensor out;

  auto operands() { return std::tie(lookup, out); }
  OpCost cost() const { return pass_over("embedding", out, out); }
  void reference() const;
  static Check check();
};

/// Adds each of `rows` to its row of the table, in the order of the tokens.
struct ScatterAddRows {
  Tensor rows;
  RowLookup lookup;

  auto operands() { return std::tie(rows, lookup); }
  auto indices() { return std::tie(lookup.ids); }
  OpCost cost() const { return pass_over("embedding, backward", rows, rows, rows); }
  void reference() const;
};

}  // namespace bevatron
