#pragma once

#include <optional>
#include <string>

#include "nn/linear.h"
#include "nn/norm.h"

namespace bevatron {

struct ResidualConfig {
  int64_t width = 0;
  std::optional<NormOptions> input_norm;
  std::optional<NormOptions> output_norm;
  double multiplier = 1;
  double dropout = 0;  ///< Only where there is an output norm; otherwise the branch has its own.
};

/// What lies between the residual stream and one of its branches, on both sides:
/// stream + multiplier * output_norm(branch(input_norm(stream))), where each part is optional.
class Residual {
 public:
  /// `name` is the branch's: "layers.3.mlp".
  Residual(const LayerContext& context, const std::string& name, const ResidualConfig& config);

  Var input(const Pass& pass, const Var& stream) const;
  Var add(const Var& stream, const Branch& branch) const;

 private:
  const LayerContext& context_;
  std::optional<Norm> input_norm_;
  std::optional<Norm> output_norm_;
  float multiplier_;
  DropoutSite dropout_;
};

/// stream + multiplier * dropout(term), where the stream may be an empty Var. The sum takes the
/// term's memory, so no backward node may read that.
Var add_term(const LayerContext& context, const Pass& pass, const Var& stream, const Var& term,
             const DropoutSite& site = {"", 0}, float multiplier = 1);

}  // namespace bevatron
