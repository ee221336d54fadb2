#pragma once

#include <string>

#include "tensor/tensor.h"

namespace bevatron {

/// A rectangle of a logical tensor: the whole, unsharded and unpadded tensor that a one-rank run
/// would hold. Ranks describe their state to checkpoints as pieces, whatever the layout.
struct TensorPiece {
  std::string name;
  Shape logical_shape;
  int64_t row = 0;  ///< Where `values` starts in the logical tensor.
  int64_t col = 0;
  Tensor values;
};

}  // namespace bevatron
