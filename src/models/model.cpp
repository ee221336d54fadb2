#include "models/model.h"

#include "models/vision/tensors.h"

namespace bevatron {
namespace {

auto freezer(const ModelSpec& config, const FrozenParts& frozen) {
  return [config, frozen](std::string_view name) { return is_frozen(config, frozen, name); };
}

}  // namespace

ExecutionConfig frozen_execution(const ExecutionConfig& trained) {
  return {.dtype = trained.dtype,
          .sequence_parallel = trained.sequence_parallel,
          .overlap_tensor_parallel = trained.overlap_tensor_parallel,
          .pipeline = {.chunks_per_rank = trained.pipeline.chunks_per_rank, .any_depth = true},
          .assumed_imbalance = trained.assumed_imbalance,
          .frozen = {.tower = true, .decoder = true},
          .context_exchanges = trained.context_exchanges};
}

Model::Model(const ModelSpec& config, const ExecutionConfig& execution, Backend& backend,
             Mesh& mesh, const BucketPolicy& buckets)
    : objective_(execution.objective),
      microbatch_group_(execution.pipeline.microbatch_group),
      params_(backend, {execution.dtype, mesh.shape, mesh.world->rank(), buckets,
                        freezer(config, execution.frozen)}),
      adapter_(config.adapter),
      context_{backend, params_,
               TensorParallel(backend, *mesh.tp, execution.sequence_parallel,
                              execution.overlap_tensor_parallel)} {
  context_.mesh = &mesh;
  if (adapter_) context_.adapter = &*adapter_;
  context_.keep_cheap_values = execution.keep_cheap_values;
  if (execution.fp8)
    context_.fp8 = &fp8_.emplace(*execution.fp8, backend, mesh, execution.keep_cheap_values);
  if (config.has_experts()) {
    ledger_.emplace(backend, config.routers(), config.mixture.experts,
                    config.mixture.balancing.bias_rate);
    context_.experts = {mesh.experts.get(), &*ledger_, mesh.shape.experts.value_or(ExpertGrid()),
                        execution.assumed_imbalance};
  }
  const int chunks = execution.pipeline.chunks_per_rank;
  for (int chunk = 0; chunk < chunks; ++chunk) {
    stages_.emplace_back(context_, config, execution,
                         StagePlace{mesh.pp->rank(), mesh.pp->size(), chunk, chunks});
  }
  if (const auto& teacher = execution.teacher)
    teacher_ = std::make_unique<Model>(teacher->model, frozen_execution(execution), backend, mesh,
                                       buckets);
}

std::vector<Stage*> Model::chunks() {
  std::vector<Stage*> chunks;
  chunks.reserve(stages_.size());
  for (DecoderStage& stage : stages_) chunks.push_back(&stage);
  return chunks;
}

void Model::switch_generation(bool on) {
  if (fp8_) fp8_->suspend(on);
  context_.tp.sum_in_rank_order(on && context_.backend.async() == nullptr);
}

void Model::allocate() {
  params_.allocate();
  if (fp8_) fp8_->allocate();
  if (teacher_) teacher_->allocate();
}

}  // namespace bevatron
