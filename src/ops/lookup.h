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

/// Row t of out is the sum over i of weights(t, i) times row places(t, i) of `rows`.
struct MixRows {
  Tensor rows;
  Tensor
      places;  ///< int32 [tokens, terms], where -1 is no row. Without it, row t is the only term.
  Tensor weights;  ///< Optional fp32 [tokens, terms].
  Tensor out;

  int64_t terms() const { return places ? places.cols() : 1; }

  auto operands() { return std::tie(rows, places, weights, out); }
  OpCost cost() const { return pass_over("mix rows", out, rows); }
  void reference() const;
  static Check check();
};

}  // namespace bevatron
