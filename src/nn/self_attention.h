#pragma once

#include <optional>
#include <string>

#include "nn/head_norm.h"
#include "nn/linear.h"
#include "nn/query_key_norm.h"

namespace bevatron {

struct AttentionConfig {
  int64_t hidden = 0;
  int64_t heads = 0;
  int64_t kv_groups = 0;
  int64_t head_size = 0;
  bool qkv_bias = true;
  bool output_bias = true;
  bool rotary_interleaved = false;
  double weight_dropout = 0;
  double output_dropout = 0;
  double init_std = 0;
  double output_init_std = 0;
  bool recompute_core = false;  ///< Compute the heads' outputs again rather than save them.
  bool causal = true;
  std::optional<double> qk_norm_epsilon;  ///< Gives it a QueryKeyNorm.
  std::optional<NormOptions> head_norm;   ///< Gives it a HeadNorm.

  /// For each token of a forward pass that attends to `keys` tokens.
  int64_t multiplications(int64_t keys) const {
    return 2 * head_size * (hidden * (heads + kv_groups) + keys * heads);
  }
};

/// The attention branch: dropout(output(attention(query, key, value))). The ranks share
/// out the key-value groups as evenly as they can, and each needs at least one.
class SelfAttention {
 public:
  SelfAttention(const LayerContext& context, const std::string& prefix,
                const AttentionConfig& config);

  Branch operator()(const Pass& pass, const Var& x) const {
    return {output_, pass, attend(pass, normalize(pass, qkv_(pass, x)))};
  }

 private:
  Var normalize(const Pass& pass, const Var& qkv) const;
  /// From [tokens, queries | keys | values] of this rank's heads, which it turns in place.
  Var attend(const Pass& pass, const Var& qkv) const;
  Attention describe(const Pass& pass, const Tensor& qkv) const;
  void run(Attention& op) const;

  const LayerContext& context_;
  AttentionConfig config_;
  IndexRange heads_;  ///< These three are this rank's.
  int64_t query_width_;
  int64_t kv_width_;
  ColumnParallelLinear qkv_;
  std::optional<QueryKeyNorm> qk_norm_;
  std::optional<HeadNorm> head_norm_;
  DropoutSite dropout_;
  RowParallelLinear output_;
};

}  // namespace bevatron
