#pragma once

#include <span>
#include <vector>

#include "models/stage.h"
#include "optim/gradient_reducer.h"
#include "pipeline/schedule.h"
#include "pipeline/stage_link.h"

namespace bevatron {

/// Runs one rank's stages over a batch's microbatches by following a schedule. A run without
/// pipeline parallelism is simply the schedule of one stage.
class Executor {
 public:
  /// `fp8` may be null. `microbatch_group` is as in PipelineSplit.
  Executor(std::vector<Stage*> chunks, ParamStore& params, Fp8Scaling* fp8, Backend& backend,
           Mesh& mesh, int microbatch_group = 0);

  /// Each of these chunks will run just before the model's own, and its tensors travel with theirs.
  void add_teacher(std::vector<Stage*> chunks, ParamStore& params);

  /// Both add to the objective's totals, which are `loss_total` on the last stage. Another
  /// `objective` may stand in for the model's.
  void evaluate(std::span<const Microbatch> batch, const Tensor& loss_total,
                const Objective* objective = nullptr);
  /// Leaves the gradients reduced; those of microbatch k are weighed by gradient_scales[k].
  void train(std::span<const Microbatch> batch, std::span<const GradientScales> gradient_scales,
             const Tensor& loss_total, const Tensor& side_totals, GradientReducer& reducer);

 private:
  class Run;

  using Scheduler = std::vector<Action> (*)(const PipelineShape& shape, int rank);

  std::vector<Action> own_schedule(Scheduler scheduler, size_t microbatches) const;

  std::vector<Stage*> chunks_;
  ParamStore& params_;
  Fp8Scaling* fp8_;
  Backend& backend_;
  Mesh& mesh_;
  Communicator& ranks_;
  int microbatch_group_;
  std::vector<Stage*> teacher_chunks_;
  ParamStore* teacher_params_ = nullptr;
};

}  // namespace bevatron
