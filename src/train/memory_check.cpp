#include "train/memory_check.h"

#include <fmt/format.h>

#include "base/numbers.h"
#include "models/attachments.h"
#include "train/largest_batch.h"
#include "train/rehearsal.h"

namespace bevatron {
namespace {

std::string as_bytes(int64_t bytes) { return format_bytes(static_cast<double>(bytes)); }

std::string shortage(int64_t needed, int64_t available, int sharing_ranks) {
  return fmt::format(
      "{}{}, but only {} is available", as_bytes(needed),
      sharing_ranks > 1 ? fmt::format(" for each of this host's {} ranks", sharing_ranks) : "",
      as_bytes(available));
}

RankMemory rehearsed_memory(const TrainConfig& config, std::span<const Sample> samples,
                            Backend& backend, const Mesh& mesh) {
  const DeviceRates rates = rates_for_memory(backend.async() != nullptr);
  return Rehearsal(config, samples, rates).run_pipeline(mesh.world->rank())[mesh.pp->rank()].memory;
}

/// The imbalance is only assumed, and so is no ground for a refusal.
bool fits_with_even_loads(TrainConfig config, std::span<const Sample> samples, Backend& backend,
                          const Mesh& mesh, int64_t available) {
  if (mesh.experts->size() == 1) return false;
  config.execution.assumed_imbalance = 1;
  return rehearsed_memory(config, samples, backend, mesh).peak() <= available;
}

/// What would shrink a rank's weights, gradients and optimizer, and is not in use yet.
std::string remedies_for_state(const TrainConfig& config, bool on_gpu) {
  const OptimizerConfig& optimizer = config.optimizer;
  const int replicas = config.mesh.dp * config.mesh.cp;
  const bool fully_sharded = optimizer.sharding == OptimizerSharding::weights;
  std::vector<std::string> ways;
  if (replicas > 1 && !fully_sharded)
    ways.push_back(
        fmt::format("shard them over the {} replicas with --use-megatron-fsdp", replicas));
  if (config.mesh.shard_copies > 1)
    ways.emplace_back("lower --num-distributed-optimizer-instances");
  if (on_gpu && optimizer.storage.offloaded < 1) {
    ways.emplace_back(optimizer.storage.offloaded > 0
                          ? "raise --optimizer-offload-fraction"
                          : "keep the optimizer's part on the host with --optimizer-cpu-offload");
  }
  ways.push_back(fmt::format(
      "spread them over more {}{}{}", on_gpu ? "GPUs" : "hosts",
      fully_sharded  ? ""
      : replicas > 1 ? " with --tensor-model-parallel-size or "
                       "--pipeline-model-parallel-size"
                     : " with --use-megatron-fsdp, --tensor-model-parallel-size or "
                       "--pipeline-model-parallel-size",
      config.model.has_experts() ? ", and the experts with --expert-model-parallel-size" : ""));
  return fmt::format("{}; or lower --num-layers or --hidden-size", fmt::join(ways, "; "));
}

std::string remedies_for_activations(const TrainConfig& config, bool on_gpu) {
  std::vector<std::string> ways;
  if (config.schedule.micro_batch > 1) ways.emplace_back("lower --micro-batch-size");
  if (config.execution.recompute.mode != RecomputeMode::uniform && !config.skip_training) {
    ways.emplace_back(config.execution.recompute.mode == RecomputeMode::block
                          ? "use --recompute-method uniform"
                          : "use --recompute-granularity full");
  }
  if (config.execution.dtype == DType::f32) ways.emplace_back("use --bf16");
  if (config.mesh.tp > 1 && !config.execution.sequence_parallel && !config.model.retro)
    ways.emplace_back("use --sequence-parallel");
  ways.push_back(
      fmt::format("divide each sample over more {} with {}", on_gpu ? "GPUs" : "hosts",
                  config.model.retro ? "--tensor-model-parallel-size" : "--context-parallel-size"));
  return fmt::format("{}; or lower --seq-length", fmt::join(ways, "; "));
}

/// A part goes without advice if it would fit alone and the other would not.
std::string advice_for(const TrainConfig& config, const RankMemory& memory, int64_t available,
                       bool on_gpu) {
  const bool state_fits = memory.state() < available;
  const bool activations_fit = memory.activations < available;
  return fmt::format(
      "Weights, gradients and optimizer take {}{}. Activations take {}{}", as_bytes(memory.state()),
      state_fits && !activations_fit ? "" : ": " + remedies_for_state(config, on_gpu),
      as_bytes(memory.activations),
      activations_fit && !state_fits ? "" : ": " + remedies_for_activations(config, on_gpu));
}

}  // namespace

void check_training_memory(const TrainConfig& config, Backend& backend, const Mesh& mesh,
                           int sharing_ranks, const Log& log) {
  const int64_t available = backend.memory_available() / sharing_ranks;
  RankMemory memory = rehearsed_memory(config, {}, backend, mesh);
  if (memory.peak() <= available) return;
  // Finding the fullest microbatch takes a pass over the run, which is seldom needed.
  const std::vector<Sample> fullest = fullest_microbatch(config);
  if (!fullest.empty()) memory = rehearsed_memory(config, fullest, backend, mesh);
  if (memory.peak() <= available) return;

  const std::string needs = shortage(memory.peak(), available, sharing_ranks);
  if (fits_with_even_loads(config, fullest, backend, mesh, available)) {
    log.warn(
        "the run fits only while the experts' loads are nearly even: at {:g} times an even share "
        "it needs {}",
        config.execution.assumed_imbalance, needs);
    return;
  }
  if (attachments_vary(config.model) && memory.state() < available) {
    log.warn("the longest samples with the most tiles would need {}", needs);
    return;
  }
  fail("not enough memory: this run needs {}. {}. `bevatron plan --layouts 5` looks for what fits",
       needs, advice_for(config, memory, available, backend.async() != nullptr));
}

ExecutionConfig with_spare_memory_used(const TrainConfig& config, Backend& backend,
                                       const Mesh& mesh, int sharing_ranks, const Log& log) {
  // The rest is for what a rehearsal does not see: gaps, workspaces and NCCL's buffers.
  constexpr double kUsableShare = 0.75;
  const bool asks_for_little = config.execution.recompute.mode != RecomputeMode::none;
  if (backend.async() == nullptr || asks_for_little || config.skip_training)
    return config.execution;
  TrainConfig keeping = config;
  keeping.execution.keep_cheap_values = true;
  const int64_t needed = rehearsed_memory(keeping, {}, backend, mesh).peak();
  const double room =
      kUsableShare * static_cast<double>(backend.memory_available()) / sharing_ranks;
  if (static_cast<double>(needed) > room) return config.execution;
  log.info("memory: the GPU has room to keep values that it would compute again ({} in all)",
           as_bytes(needed));
  return keeping.execution;
}

void check_inference_memory(Model& model, const Backend& backend, int sharing_ranks) {
  const int64_t needed = model.weight_bytes();
  const int64_t available = backend.memory_available() / sharing_ranks;
  if (needed <= available) return;
  fail(
      "not enough memory: this run needs at least {}. That is the weights alone; --bf16 holds them "
      "in two bytes each",
      shortage(needed, available, sharing_ranks));
}

}  // namespace bevatron
