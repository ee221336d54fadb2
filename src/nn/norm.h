#pragma once

#include <string>

#include "nn/context.h"

namespace bevatron {

/// LayerNorm or RMSNorm. Its output is replayed rather than saved, unless cheap values are kept.
class Norm {
 public:
  /// Inside a tensor-parallel region, each rank norms rows of its own.
  enum class Place { outside_region, inside_region };

  Norm(const LayerContext& context, const std::string& name, int64_t width,
       const NormOptions& options, Place place = Place::outside_region, bool decays = false);

  /// Its backward node keeps any promise_row_sum() of x's gradient.
  Var operator()(const Pass& pass, const Var& x) const;

  /// The two halves of that, for a layer that has a backward node of its own. Each run of `width`
  /// columns is normed by itself. `x_grad` may be `out_grad`.
  void forward(const Tensor& x, const Tensor& out) const;
  void backward(const Tensor& x, const Tensor& out_grad, const Tensor& x_grad) const;

 private:
  Tensor apply(const Tensor& x) const;
  NormBackward backward_op(const Tensor& x, const Tensor& out_grad, const Tensor& x_grad) const;

  Backend& backend_;
  bool replays_;
  NormOptions options_;
  Param& gain_;
  Param* bias_;
};

}  // namespace bevatron
