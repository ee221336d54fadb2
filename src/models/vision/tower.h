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
    const Var h = add(x, attention_scale_, attention_(pass, attention_norm_(pass, x)));
    return add(h, mlp_scale_, mlp_(pass, mlp_norm_(pass, h)));
  }

 private:
  /// x + scale * branch
  static Var add(const Var& x, const std::optional<ScaledResidual>& scale, const Branch& branch) {
    return scale ? (*scale)(branch.pass, branch.alone(), x) : x + branch;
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
