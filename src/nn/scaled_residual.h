#pragma once

#include <string>

#include "nn/context.h"

namespace bevatron {

/// residual + gain * x, with a learned gain for each channel: a branch's "layer scale".
class ScaledResidual {
 public:
  ScaledResidual(const LayerContext& context, const std::string& name, int64_t width);

  Var operator()(const Pass& pass, const Var& x, const Var& residual) const;

 private:
  Backend& backend_;
  Param& gain_;
};

}  // namespace bevatron
