#pragma once

#include <optional>
#include <string>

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
};

/// The attention branch: residual + dropout(output(attention(query, key, value))). The ranks share
/// out the key-value groups as evenly as they can, and each needs at least one.
class SelfAttention {
 public:
  SelfAttention(const LayerContext& context, const std::string& prefix,
                const AttentionConfig& config);

  Var operator()(const Pass& pass, const Var& x, const Var& residual) const {
    const Var qkv = qkv_(pass, x);
    return output_(pass, attend(pass, qk_norm_ ? (*qk_norm_)(pass, qkv) : qkv), residual);
  }

 private:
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
  DropoutSite dropout_;
  RowParallelLinear output_;
};

}  // namespace bevatron
