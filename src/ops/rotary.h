#pragma once

#include "ops/op.h"

namespace bevatron {

/// Turns the leading channels of each head of x in place. A table whose cosines and sines are
/// multiplied by an amplitude also stretches those channels by it.
struct Rotation {
  Tensor x;          ///< [tokens, heads * head_size]
  Tensor positions;  ///< int32 [tokens]
  Tensor table;      ///< fp32 [positions, 2 * pairs]: the cosines, then the sines.
  int64_t head_size = 0;
  bool interleaved = false;
  bool inverse = false;  ///< Negate the sines, which is the backward pass.

  auto operands() { return std::tie(x, positions, table); }
  OpCost cost() const { return pass_over("rotary", x, x); }
  void reference() const;
  static Check check();
};

}  // namespace bevatron
