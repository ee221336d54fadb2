#pragma once

#include <string>

#include "nn/context.h"

namespace bevatron {

/// LayerNorm or RMSNorm. Its output is replayed rather than saved.
class Norm {
 public:
  Norm(const LayerContext& context, const std::string& name, int64_t width,
       const NormOptions& options);

  Var operator()(const Pass& pass, const Var& x) const;

 private:
  Tensor apply(const Tensor& x) const;

  Backend& backend_;
  NormOptions options_;
  Param& gain_;
  Param* bias_;
};

}  // namespace bevatron
