#pragma once

#include "models/vision/config.h"
#include "nn/linear.h"

namespace bevatron {

/// A tower's input: each patch through one matrix (a convolution whose stride is its size), the
/// class token in front of each tile, and learned positions. Every tensor-parallel rank holds and
/// computes all of it.
class PatchEmbedding {
 public:
  PatchEmbedding(const LayerContext& context, const TowerConfig& config, double init_std);

  /// [tiles * patches, patch values] to [tiles * tokens, hidden]
  Var operator()(const Pass& pass, const Var& patches) const;

 private:
  Backend& backend_;
  TowerConfig config_;
  Projection projection_;
  Param* bias_ = nullptr;
  Param* class_token_ = nullptr;
  Param* positions_ = nullptr;
};

}  // namespace bevatron
