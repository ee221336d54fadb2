#pragma once

#include "ops/op.h"

namespace bevatron {

/// Which of a linear layer's three products one is.
enum class ProductRole { unstated, forward, input_gradient, weight_gradient };

/// out = a b / (a_scale b_scale) + bias + addend, with a as [m, k] and b as [k, n] once transposed.
struct Matmul {
  Tensor a;
  Tensor b;
  Tensor out;
  bool transpose_a = false;
  bool transpose_b = false;
  Tensor bias;     ///< Optional [n].
  Tensor addend;   ///< Optional [m, n] of out's type; it may be `out` itself.
  Tensor a_scale;  ///< fp32 [1], with 8-bit operands only.
  Tensor b_scale;
  /// Profiles otherwise guess it from the transposes. With 8-bit operands, a forward product may
  /// keep its running sums in a GPU's 8-bit units, which have fewer digits than fp32.
  ProductRole role = ProductRole::unstated;

  int64_t depth() const { return transpose_a ? a.rows() : a.cols(); }

  auto operands() { return std::tie(a, b, out, bias, addend, a_scale, b_scale); }
  OpCost cost() const;
  void reference() const;
  static Check check();
};

/// A product for each group of rows, with that group's own matrix. A group may be empty.
///
/// The groups divide the rows of a and out, while b and the bias are stacks with a part for each.
/// With transpose_a, they divide the rows of a and b, and the stacks are out and the addend.
struct GroupedMatmul {
  Matmul all;
  Tensor offsets;  ///< int32 [groups + 1]
  Tensor a_ids;    ///< Optional int32: row i of the operand is row a_ids[i] of all.a.
  Tensor b_ids;    ///< The same for b, only with transpose_a.

  int64_t groups() const { return offsets.rows() - 1; }
  /// One group, given the offsets' values. An operand with ids stays whole, and they are the
  /// group's. The result has no offsets.
  GroupedMatmul group(std::span<const int32_t> starts, int64_t index) const;

  auto operands() { return std::tie(all, offsets, a_ids, b_ids); }
  auto indices() { return std::tie(offsets); }
  OpCost cost() const;
  void reference() const;
  static Check check();
};

}  // namespace bevatron
