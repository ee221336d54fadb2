#pragma once

#include <deque>
#include <optional>

#include "models/vision/patch_embedding.h"
#include "nn/mlp.h"
#include "nn/norm.h"
#include "nn/scaled_residual.h"
#include "nn/self_attention.h"

namespace bevatron {

/// One pre-norm layer in which every token of a tile sees all others.
class TowerBlock {
 public:
  TowerBlock(const LayerContext& context, const TowerConfig& config, const std::string& prefix,
             double init_std);

  /// [tokens, hidden] to [tokens, hidden]
  Var operator()(const Pass& pass, const Var& x) const {
    const Var h = join(pass, attention_, attention_scale_, attention_norm_(pass, x), x);
    return join(pass, mlp_, mlp_scale_, mlp_norm_(pass, h), h);
  }

 private:
  /// residual + scale * branch(x)
  static Var join(const Pass& pass, const auto& branch, const std::optional<ScaledResidual>& scale,
                  const Var& x, const Var& residual) {
    return scale ? (*scale)(pass, branch(pass, x, {}), residual) : branch(pass, x, residual);
  }

  Norm attention_norm_;
  SelfAttention attention_;
  std::optional<ScaledResidual> attention_scale_;
  Norm mlp_norm_;
  Mlp mlp_;
  std::optional<ScaledResidual> mlp_scale_;
};

/// InternViT, CLIP or SigLIP. `context` must not be sequence-parallel.
class Tower {
 public:
  Tower(const LayerContext& context, const TowerConfig& config, double init_std, bool recompute);

  /// [tiles * patches, patch values] to [tiles * tokens, hidden]
  Var operator()(Tape& tape, const Var& patches) const;

 private:
  Var run_block(const Pass& pass, const TowerBlock& block, const Var& x) const;

  Backend& backend_;
  TowerConfig config_;
  bool recompute_;
  PatchEmbedding embedding_;
  std::optional<Norm> input_norm_;
  std::deque<TowerBlock> blocks_;
  std::optional<Norm> final_norm_;
};

}  // namespace bevatron
