#pragma once

#include <functional>
#include <vector>

#include "autograd/tape.h"
#include "data/microbatch.h"
#include "nn/context.h"

namespace bevatron {

/// What a stage is given for one microbatch, besides the previous stage's tensors.
struct StageRun {
  Tape& tape;  ///< It records in training, and only then.
  const Microbatch& batch;
  Tensor loss_total;   ///< As in Objective::add_loss.
  Tensor side_totals;  ///< As in Pass.
  GradientScales scales;
  Fp8Pass fp8;
  /// Called in the backward pass as the store's parameters [first, end) get their gradients for
  /// this microbatch, from the stage's last to its first.
  std::function<void(size_t first, size_t end)> on_gradients;
};

/// A slice of a model, which is all that a pipeline needs to know of one.
class Stage {
 public:
  virtual ~Stage() = default;

  /// The first stage has no inputs. The last has no outputs, and adds to the loss instead.
  virtual std::vector<Var> forward(const StageRun& run, std::vector<Var> inputs) = 0;
};

}  // namespace bevatron
