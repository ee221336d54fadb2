#pragma once

#include <algorithm>
#include <optional>
#include <string>

#include "nn/attention_core.h"
#include "nn/linear.h"
#include "nn/mixer_options.h"
#include "nn/query_key_norm.h"

namespace bevatron {

struct AttentionConfig {
  int64_t hidden = 0;
  int64_t heads = 0;
  int64_t kv_groups = 0;
  int64_t head_size = 0;
  bool qkv_bias = true;
  bool output_bias = true;
  double weight_dropout = 0;
  double output_dropout = 0;
  double init_std = 0;
  double output_init_std = 0;
  bool recompute_core = false;  ///< Compute the heads' outputs again rather than save them.
  bool causal = true;
  std::optional<QueryKeyNormConfig> qk_norm;
  RotaryAngles Pass::* rotary = nullptr;  ///< Which of a pass's angles it turns by, if any.
  bool rotary_interleaved = false;
  int64_t window = 0;  ///< These three are as in the Attention op.
  std::optional<double> scale;
  double soft_cap = 0;
  SoftmaxKind softmax = SoftmaxKind::vanilla;
  bool gated = false;  ///< The heads' outputs are multiplied by sigmoid(gate(x)).
  ContextExchange exchange = ContextExchange::p2p;

  /// For each token of a forward pass over `keys` tokens.
  int64_t multiplications(int64_t keys) const {
    const int64_t projected = (gated ? 3 : 2) * heads + 2 * kv_groups;
    const int64_t seen = window > 0 ? std::min(window, keys) : keys;
    return head_size * (hidden * projected + 2 * seen * heads);
  }
};

/// The attention branch: dropout(output(attention(query, key, value))). The ranks share
/// out the key-value groups as evenly as they can, and each needs at least one.
class SelfAttention {
 public:
  SelfAttention(const LayerContext& context, const std::string& prefix,
                const AttentionConfig& config);

  Branch operator()(const Pass& pass, const Var& x) const {
    return {output_, pass, attend(pass, projections_(pass, x))};
  }

 private:
  /// The columns of [tokens, queries | keys | values | gates] of this rank's heads.
  struct Columns {
    Tensor queries_and_keys;
    Tensor values;
    Tensor gates;  ///< Absent unless it is gated.
  };

  Columns columns_of(const Tensor& fused) const;
  /// From those columns, of which it may change the queries and keys.
  Var attend(const Pass& pass, const Var& fused) const;
  void rotate(const RotaryAngles& angles, const Tensor& queries_and_keys, bool inverse) const;
  Attention describe(const Pass& pass, const Tensor& queries_and_keys, const Tensor& values) const;
  /// The heads' outputs, where the keys and values of `op` join those of earlier passes.
  Tensor attend_to_cache(KvCache& cache, const Attention& op) const;
  Tensor apply_gates(const Tensor& gates, const Tensor& heads) const;
  /// Writes the gradients of the queries, keys, values and gates from that of the output.
  void attend_backward(AttentionCore& core, const Tensor& gates, Tensor out_grad,
                       const Columns& grads) const;

  const LayerContext& context_;
  AttentionConfig config_;
  IndexRange heads_;  ///< These three are this rank's.
  int64_t query_width_;
  int64_t kv_width_;
  ColumnParallelLinear projections_;
  std::unique_ptr<const QueryKeyNorm> qk_norm_;
  Param* sinks_;  ///< Null unless they are learned.
  DropoutSite dropout_;
  RowParallelLinear output_;
};

}  // namespace bevatron
