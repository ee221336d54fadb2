#pragma once

#include <string>

#include "nn/context.h"

namespace bevatron {

/// LayerNorm or RMSNorm. Its output is replayed rather than saved, unless cheap values are kept.
class Norm {
 public:
  Norm(const LayerContext& context, const std::string& name, int64_t width,
       const NormOptions& options);

  Var operator()(const Pass& pass, const Var& x) const;

 private:
  Tensor apply(const Tensor& x) const;

  Backend& backend_;
  bool replays_;
  NormOptions options_;
  Param& gain_;
  Param* bias_;
};

}  // namespace bevatron
