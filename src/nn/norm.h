#pragma once

#include <string>

#include "nn/context.h"

namespace bevatron {

/// LayerNorm or RMSNorm. Its output is replayed rather than saved, unless cheap values are kept.
class Norm {
 public:
  /// Inside a tensor-parallel region, each rank norms rows of its own.
  enum class Place { outside_region, inside_region };

  Norm(const LayerContext& context, const std::string& name, int64_t width,
       const NormOptions& options, Place place = Place::outside_region);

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
