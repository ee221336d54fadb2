#pragma once

#include <span>

#include "nn/context.h"

namespace bevatron {

struct LossTarget {
  Tensor labels;             ///< int32 [scored tokens]
  Tensor mask;               ///< fp32 [scored tokens]
  Tensor total;              ///< fp64 [1]: the sum of mask * loss is added here, on every rank.
  float gradient_scale = 1;  ///< The gradient is that of this multiple of the sum.
  /// These two are absent where all tokens are scored.
  Tensor scored;  ///< int32 [scored tokens]: which they are.
  Tensor places;  ///< int32 [tokens]: the inverse, with -1 for the others.
};

/// Uploads labels and mask. If many tokens are masked, only the rest will be scored.
LossTarget make_loss_target(Backend& backend, std::span<const int32_t> labels,
                            std::span<const float> mask, const Tensor& total, float gradient_scale);

/// The product with the vocabulary, which is split over the ranks, and its cross entropy.
class OutputLayer {
 public:
  static constexpr int64_t kChunkLogits = int64_t{1} << 25;

  OutputLayer(const LayerContext& context, Param& weight, const LogitOptions& options = {},
              int64_t chunk_logits = kChunkLogits)
      : context_(context), weight_(weight), options_(options), chunk_logits_(chunk_logits) {}

  /// The same layer, but its losses give the weight no gradient.
  OutputLayer detached() const {
    OutputLayer copy = *this;
    copy.trains_weight_ = false;
    return copy;
  }

  /// This rank's columns of the logits.
  Tensor logits(const Tensor& x, DType dtype) const;

  /// Works through the tokens in chunks, so the full logits never exist. For the same reason it
  /// needs no node: on a recording tape it computes the gradients of x and the weight at once.
  void add_loss(const Pass& pass, const Var& x, const LossTarget& target) const;
  /// fp64 [tokens]: the log-probability of each of the int32 `labels`, on every rank. Its gradient
  /// is fp32. The backward pass computes each chunk of logits again.
  Var log_probabilities(const Pass& pass, const Var& x, const Tensor& labels) const;

 private:
  /// The logits before the options adjust them.
  Tensor products(const Tensor& x, DType dtype) const;
  /// Scores all of `input`. With `gradient`, adds to the weight's and returns that of `input`.
  Tensor score(const Tensor& input, const LossTarget& target, bool gradient,
               const Tensor& losses = {}) const;

  const LayerContext& context_;
  Param& weight_;
  LogitOptions options_;
  int64_t chunk_logits_;
  bool trains_weight_ = true;
};

}  // namespace bevatron
