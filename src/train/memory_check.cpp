#include "train/memory_check.h"

#include <algorithm>

#include "base/numbers.h"
#include "optim/optimizer.h"

namespace bevatron {
namespace {

/// Records are not padded, so they count with their mean length.
int64_t tokens_per_sample(const TrainConfig& config) {
  if (!config.instructions) return config.schedule.seq_length;
  const EncodedRecords& records = *config.instructions->parts[static_cast<size_t>(Part::train)];
  return records.token_count() / records.size();
}

/// What the layers keep for the backward passes that are open at once.
double saved_activation_bytes(const TrainConfig& config, const Mesh& mesh) {
  const GptConfig& model = config.model;
  const ExecutionConfig& execution = config.execution;
  const int tp = mesh.tp->size();
  const int64_t stream = model.hidden / (execution.sequence_parallel ? tp : 1);
  const int64_t attention = (model.heads + 2 * model.kv_groups) * model.head_size;
  const int64_t mlp = model.ffn_hidden * (is_gated(model.activation) ? 2 : 1);
  const int64_t per_layer = 2 * stream + (attention + mlp) / tp;

  const int chunks = execution.pipeline.chunks_per_rank;
  const int64_t layers = layers_of_stage(model.layers, execution.pipeline,
                                         {mesh.pp->rank(), mesh.pp->size(), 0, chunks})
                             .count;
  const int64_t microbatches =
      config.schedule.global_batch / config.schedule.micro_batch / mesh.dp->size();
  const int64_t open = chunks * std::min<int64_t>(mesh.pp->size() - mesh.pp->rank(), microbatches);
  const int64_t recomputed = std::min(execution.recompute.layers, layers);
  int64_t kept_layers = open * layers;
  if (execution.recompute.mode == RecomputeMode::uniform) kept_layers = recomputed;
  if (execution.recompute.mode == RecomputeMode::block) {
    kept_layers = std::max<int64_t>(open * (layers - recomputed), 1);
  }
  return static_cast<double>(kept_layers * per_layer * size_of(execution.dtype)) *
         static_cast<double>(config.schedule.micro_batch) *
         static_cast<double>(tokens_per_sample(config));
}

void require_memory(double needed, const Backend& backend, int sharing_ranks,
                    std::string_view explanation) {
  const double available = static_cast<double>(backend.memory_available()) / sharing_ranks;
  if (needed <= available) return;
  fail("not enough memory: this run needs at least {}{}, but only {} is available. {}",
       format_bytes(needed),
       sharing_ranks > 1 ? fmt::format(" for each of this host's {} ranks", sharing_ranks) : "",
       format_bytes(available), explanation);
}

}  // namespace

void check_training_memory(const TrainConfig& config, GptModel& model, const Backend& backend,
                           const Mesh& mesh, int sharing_ranks) {
  const auto state = static_cast<double>(
      Optimizer::state_bytes(config.optimizer, model.params(), mesh.dp->size()));
  const double activations = config.skip_training ? 0 : saved_activation_bytes(config, mesh);
  require_memory(
      state + activations, backend, sharing_ranks,
      fmt::format("Weights, gradients and optimizer take {}: lower --num-layers or --hidden-size, "
                  "or spread "
                  "them over more hosts with --tensor-model-parallel-size, "
                  "--pipeline-model-parallel-size or "
                  "--use-distributed-optimizer. Activations take {}: lower --micro-batch-size or "
                  "--seq-length, or use --bf16 or --recompute-granularity full",
                  format_bytes(state), format_bytes(activations)));
}

void check_inference_memory(GptModel& model, const Backend& backend, int sharing_ranks) {
  const ParamStore& params = model.params();
  require_memory(static_cast<double>(params.element_count() * size_of(params.dtype())), backend,
                 sharing_ranks, "That is the weights alone; --bf16 holds them in two bytes each");
}

}  // namespace bevatron
