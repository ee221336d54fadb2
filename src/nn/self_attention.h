#pragma once

#include <string>

#include "nn/linear.h"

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
};

/// The attention branch: residual + dropout(output(attention(query, key, value))).
class SelfAttention {
 public:
  SelfAttention(const LayerContext& context, const std::string& prefix,
                const AttentionConfig& config);

  Var operator()(const Pass& pass, const Var& x, const Var& residual) const {
    return output_(pass, attend(pass, qkv_(pass, x)), residual);
  }

 private:
  /// From [tokens, queries | keys | values] of this rank's heads, which it turns in place.
  Var attend(const Pass& pass, const Var& qkv) const;
  Attention describe(const Pass& pass, const Tensor& qkv) const;
  void run(Attention& op) const;

  const LayerContext& context_;
  AttentionConfig config_;
  int64_t query_width_;  ///< On this rank.
  int64_t kv_width_;
  ColumnParallelLinear qkv_;
  DropoutSite dropout_;
  RowParallelLinear output_;
};

}  // namespace bevatron
