#pragma once

#include "backend/cuda/products/products.h"

namespace bevatron::cuda {

/// Attention as batched products and a softmax kernel, over blocks of queries. It takes any shape
/// and type, and its dropout is the CPU's; but its scores pass through memory, so it is slow.
class ComposedAttention {
 public:
  ComposedAttention(Site& site, Products& products) : site_(site), products_(products) {}

  void forward(const Attention& op);
  void backward(const Attention& op, const AttentionGrads& grads);

 private:
  Site& site_;
  Products& products_;
};

}  // namespace bevatron::cuda
