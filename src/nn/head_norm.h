#pragma once

#include <array>

#include "nn/norm.h"

namespace bevatron {

/// Norms each head's query and key over its own channels, with gains that all heads share.
class HeadNorm {
 public:
  HeadNorm(const LayerContext& context, const std::string& prefix, int64_t head_size,
           const NormOptions& options);

  /// Changes [tokens, queries | keys | values] of this rank's heads in place.
  Var operator()(const Pass& pass, const Var& qkv, int64_t query_width, int64_t key_width) const;

 private:
  Backend& backend_;
  int64_t head_size_;
  std::array<Norm, 2> norms_;  ///< Of the queries and of the keys.
};

}  // namespace bevatron
