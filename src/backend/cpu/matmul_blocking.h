#pragma once

#include "backend/cpu/packing.h"
#include "ops/matmul.h"

// How a matrix product is cut, for the caches and for the threads.

namespace bevatron::cpu {

inline constexpr int64_t kMaxBlockRows = 256 * kStripeRows;

struct OutputBlock {
  int64_t row;
  int64_t col;
  Shape shape;
};

struct Blocking {
  Division rows;
  Division cols;
  Division depth;
  bool slices_apart = false;  ///< Whether each slice of a block's depth is a task of its own.

  int64_t blocks() const { return rows.count * cols.count; }
  OutputBlock block(int64_t index) const {
    const int64_t i = index / cols.count;
    const int64_t j = index % cols.count;
    return {rows.start(i), cols.start(j), {rows.size(i), cols.size(j)}};
  }
};

/// They fix the order of each sum, and so depend on nothing but the depth and the operands' form.
Division depth_slices(const Matmul& op, OperandForm form);
/// The columns of b whose slice fits the second-level cache.
int64_t cached_cols(const Division& slices, OperandForm form);

Blocking coarsest_blocking(const Matmul& op, const Kernels& kernels);
/// Cuts further where that evens out the threads' shares by more than it adds in packing.
Blocking choose_blocking(const Matmul& op, const Team& team);

}  // namespace bevatron::cpu
