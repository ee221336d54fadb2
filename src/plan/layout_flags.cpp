#include "plan/layout_flags.h"

#include <algorithm>

#include "config/execution_settings.h"
#include "config/expert_settings.h"
#include "config/flags/flag_table.h"
#include "config/flags/words.h"
#include "config/objective_settings.h"
#include "config/optimizer_settings.h"
#include "config/schedule_settings.h"
#include "config/sharding_settings.h"
#include "config/validation_batches.h"

namespace bevatron {
namespace {

bool is_of_layout(const Flags::Given& given) {
  const std::string_view group = given.spec->group;
  return group == "Parallelism" || group == "Expert parallelism" || group == "Recomputation" ||
         (group == "Sharding" && given.spec->name != "--ddp-bucket-size");
}

std::string mesh_flags(const LayoutChoice& choice) {
  const MeshShape& mesh = choice.mesh;
  std::string text = fmt::format(
      "--tensor-model-parallel-size {} --pipeline-model-parallel-size {}", mesh.tp, mesh.pp);
  if (choice.sequence_parallel) text += " --sequence-parallel";
  if (choice.overlaps_tensor_parallel) text += " --tp-comm-overlap";
  if (mesh.cp > 1) text += fmt::format(" --context-parallel-size {}", mesh.cp);
  if (choice.context_exchange != "p2p")
    text += fmt::format(" --cp-comm-type {}", choice.context_exchange);
  if (mesh.cp_heads > 1) {
    text += fmt::format(" --hierarchical-context-parallel-sizes {} {}", mesh.cp_heads,
                        mesh.cp / mesh.cp_heads);
  }
  if (const auto grid = mesh.experts) {
    text += fmt::format(" --expert-model-parallel-size {} --expert-tensor-parallel-size {}",
                        grid->ep, grid->tp);
  }
  return text;
}

std::string pipeline_flags(const PipelineSplit& split) {
  std::string text;
  if (split.first_stage_layers > 0) {
    text =
        fmt::format(" --decoder-first-pipeline-num-layers {} --decoder-last-pipeline-num-layers {}",
                    split.first_stage_layers, split.last_stage_layers);
  }
  if (split.chunks_per_rank > 1)
    text += fmt::format(" --num-virtual-stages-per-pipeline-rank {}", split.chunks_per_rank);
  return text;
}

std::string sharding_flags_of(const Sharding& sharding) {
  constexpr std::string_view kStages[] = {
      "", " --use-distributed-optimizer",
      " --use-megatron-fsdp --data-parallel-sharding-strategy optim_grads", " --use-megatron-fsdp"};
  std::string text(kStages[static_cast<int>(sharding.stage)]);
  if (sharding.sets > 1)
    text += fmt::format(" --num-distributed-optimizer-instances {}", sharding.sets);
  if (sharding.sets_divide_state) text += " --outer-dp-sharding-strategy optim";
  return text;
}

std::string recomputation_flags(const Recompute& recompute) {
  if (recompute.mode == RecomputeMode::none) return "";
  const std::string full = " --recompute-granularity full";
  return recompute.mode == RecomputeMode::uniform
             ? full
             : fmt::format("{} --recompute-method block --recompute-num-layers {}", full,
                           recompute.layers);
}

}  // namespace

bool has_layout(const Flags& flags) { return std::ranges::any_of(flags.given(), is_of_layout); }

Flags with_layout(const Flags& flags, std::string_view layout) {
  std::vector<std::string> words;
  for (const Flags::Given& given : flags.given()) {
    if (is_of_layout(given)) continue;
    words.push_back(given.spelling);
    words.insert(words.end(), given.values.begin(), given.values.end());
  }
  for (const std::string_view word : split_words(layout)) words.emplace_back(word);
  Flags changed(Command::plan, std::move(words));
  changed.hub_commits() = flags.hub_commits();
  return changed;
}

std::string flags_of(const LayoutChoice& choice, const Flags& flags, const TrainConfig& run) {
  std::string text = mesh_flags(choice) + pipeline_flags(choice.pipeline) +
                     sharding_flags_of(choice.sharding) + recomputation_flags(choice.recompute);
  if (choice.offloads) text += " --optimizer-cpu-offload";
  if (choice.offloads && run.optimizer.storage.offloaded > 0)
    text += " --optimizer-offload-fraction 1";
  if (flags.integer("--micro-batch-size") != choice.micro_batch)
    text += fmt::format(" --micro-batch-size {}", choice.micro_batch);
  if (!flags.has("--global-batch-size") && run.schedule.phases.empty())
    text += fmt::format(" --global-batch-size {}", run.schedule.global_batch);
  return text;
}

std::optional<TrainConfig> configure(const LayoutChoice& choice, const Flags& flags,
                                     const TrainConfig& run) {
  const Flags changed = with_layout(flags, flags_of(choice, flags, run));
  Findings findings(changed);
  const DeepSpeedFile deepspeed = read_deepspeed_file(changed, findings);
  TrainConfig config = run;
  config.schedule.micro_batch = config.data.order.micro_batch = choice.micro_batch;
  check_microbatch_tokens(choice.micro_batch, run.schedule.seq_length, findings);
  MeshShape& mesh = config.mesh = read_mesh(changed, choice.mesh.world_size(), findings);
  check_validation_batches(config.schedule, mesh.dp, findings);
  mesh.experts = read_expert_grid(changed, config.model, mesh, findings);
  config.execution = read_execution(changed, deepspeed, config.model, mesh, findings);
  config.execution.assumed_imbalance = run.execution.assumed_imbalance;
  config.execution.objective = run.execution.objective;
  config.execution.teacher = run.execution.teacher;
  for (const auto& frozen : {run.execution.teacher, run.reference.model}) {
    if (frozen)
      fit_frozen_model(frozen->checkpoint.string(), frozen->model, mesh, config.execution,
                       findings);
  }
  config.optimizer = read_optimizer(changed, deepspeed, mesh, findings);
  read_sharding(config, changed, deepspeed, findings);
  if (config.execution.pipeline.chunks_per_rank > 1)
    check_interleaving(config.schedule, mesh, findings);
  return findings.clean() ? std::optional(std::move(config)) : std::nullopt;
}

}  // namespace bevatron
