#pragma once

#include "backend/cuda/attention/shape.h"
#include "backend/cuda/site.h"

namespace bevatron::cuda {

/// Runs an op through a plan that was made for its fused_shape().
class FusedAttention {
 public:
  FusedAttention(Site& site, const AttentionShape& shape, const AttentionPlan& plan,
                 std::span<const Segment> segments)
      : site_(site), shape_(shape), plan_(plan), segments_(segments) {}

  /// The same, with NaN in all scratch before each pass, so that reading it unwritten shows.
  FusedAttention spoiling_scratch() const {
    FusedAttention spoiling = *this;
    spoiling.spoils_scratch_ = true;
    return spoiling;
  }

  void forward(const Attention& op) const;
  void backward(const Attention& op, const AttentionGrads& grads) const;

 private:
  /// Adds the tables to `operands` and runs the pass, for each batch of segments.
  void run(AttentionPass& pass, const Attention& op, AttentionOperands operands) const;

  Site& site_;
  const AttentionShape& shape_;
  const AttentionPlan& plan_;
  std::span<const Segment> segments_;
  bool spoils_scratch_ = false;
};

}  // namespace bevatron::cuda
