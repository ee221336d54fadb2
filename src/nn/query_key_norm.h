#pragma once

#include <array>
#include <string>

#include "nn/context.h"

namespace bevatron {

/// RMS-norms the queries, and the keys, over the channels of all heads together, as InternViT does.
/// Under tensor parallelism the ranks exchange two sums for each token.
class QueryKeyNorm {
 public:
  QueryKeyNorm(const LayerContext& context, const std::string& prefix, int64_t heads,
               int64_t head_size, double epsilon);

  /// [tokens, queries | keys | values] of this rank's heads, to the same.
  Var operator()(const Pass& pass, const Var& qkv) const;

 private:
  /// Queries are part 0 and keys part 1.
  Tensor part_of(const Tensor& qkv, int part) const;
  RowNorm norm_of(const Tensor& squares, int part) const;
  /// fp32 [tokens, 2]: the sums of a * b, or of a * b * gain, over all ranks' channels of each
  /// part.
  Tensor sum_products(const Tensor& a, const Tensor& b, bool with_gain) const;

  const LayerContext& context_;
  int64_t width_;  ///< Of all ranks.
  double epsilon_;
  std::array<Param*, 2> gains_;
};

}  // namespace bevatron
