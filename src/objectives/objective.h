#pragma once

#include <memory>
#include <string_view>

#include "data/microbatch.h"
#include "nn/output_layer.h"

namespace bevatron {

/// One microbatch at the end of a model.
struct Prediction {
  Backend& backend;
  const Pass& pass;
  const Microbatch& batch;
  const OutputLayer& output;
  const Var& states;  ///< What `output` reads.
};

/// What training makes small: a sum of losses over a step, divided by the sum of their weights.
class Objective {
 public:
  virtual ~Objective() = default;

  virtual double weight(const Microbatch& batch) const = 0;
  /// Adds the microbatch's sum of losses to the fp64 [1] `total`. On a recording tape, the backward
  /// pass then gives the gradient of `gradient_scale` times that sum. An objective with no fused
  /// path starts from OutputLayer::log_probabilities.
  virtual void add_loss(const Prediction& prediction, const Tensor& total,
                        float gradient_scale) const = 0;
};

/// `name` is a value of --objective. Each other file of this folder defines one.
std::shared_ptr<const Objective> make_objective(std::string_view name = "next-token");

}  // namespace bevatron
