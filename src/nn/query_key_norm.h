#pragma once

#include <functional>
#include <memory>
#include <string>

#include "nn/context.h"

namespace bevatron {

struct QueryKeyNormConfig {
  NormOptions norm;
  /// Over the channels of all heads together, with a gain for each; this needs a plain RMSNorm.
  /// Otherwise each head is normed by itself, and all share their gains.
  bool across_heads = false;
  bool decays = false;    ///< Its parameters have weight decay.
  bool gainless = false;  ///< Each head is normed by itself, and there are no parameters.
};

/// Norms an attention layer's queries, and its keys. It runs within that layer's backward node, so
/// that the gradient of the fused projection is never copied.
class QueryKeyNorm {
 public:
  /// Turns the gradient of the output into that of the input, in place.
  using Backward = std::function<void(const Tensor& grad)>;

  virtual ~QueryKeyNorm() = default;

  /// Both are [tokens, queries | keys] of this rank's heads, the first `query_width` being queries.
  virtual Backward apply(const Tensor& x, const Tensor& out, int64_t query_width) const = 0;
};

std::unique_ptr<const QueryKeyNorm> make_query_key_norm(const LayerContext& context,
                                                        const std::string& prefix,
                                                        const QueryKeyNormConfig& config,
                                                        int64_t heads, int64_t kv_groups,
                                                        int64_t head_size);

}  // namespace bevatron
