#pragma once

#include <memory>

#include "tensor/tensor.h"

namespace bevatron {

/// Host tensors of one type and shape, whose memory is used again once nothing views it: faulting
/// in a tile's pages takes longer than filling them. Thread-safe, and tensors may outlive the pool.
class TensorPool {
 public:
  TensorPool(DType dtype, Shape shape);

  /// Uninitialised.
  Tensor take() const;

 private:
  struct Shelf;

  DType dtype_;
  Shape shape_;
  std::shared_ptr<Shelf> shelf_;
};

}  // namespace bevatron
