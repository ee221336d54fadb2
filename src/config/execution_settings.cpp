#include "config/execution_settings.h"

#include <algorithm>
#include <numeric>

#include "base/numbers.h"
#include "comm/placement.h"
#include "config/context_settings.h"
#include "config/flags/value_type.h"
#include "config/fp8_settings.h"
#include "config/gpus.h"
#include "config/pipeline_settings.h"
#include "config/retro_settings.h"
#include "config/vision_settings.h"

namespace bevatron {
namespace {

constexpr std::string_view kTensorSize = "--tensor-model-parallel-size";
constexpr std::string_view kPipelineSize = "--pipeline-model-parallel-size";
constexpr std::string_view kModules = "--recompute-modules";

RecomputedModules read_recomputed_modules(const Flags& flags, const ModelSpec& model,
                                          Findings& findings) {
  const std::vector<std::string> names =
      flags.has(kModules) ? flags.list(kModules) : std::vector<std::string>{"core_attn"};
  const auto asks = [&](std::string_view name, bool model_has_it) {
    const bool named = std::ranges::find(names, name) != names.end();
    if (named && !model_has_it && model.layers > 0)
      findings.warn("{} {} saves nothing: this model has no such module", kModules, name);
    return named;
  };
  asks("moe_act", model.has_experts());
  for (const std::string_view name : {"gdp_in_proj", "gdp_qkv", "mhc"}) asks(name, false);
  return {.core = asks("core_attn", true),
          .latent_expansion = asks("mla_up_proj", model.latent.has_value()),
          .delta_net_output = asks("gdn_norm_out", !model.delta_net_layers.empty()),
          .mlp = asks("mlp", model.expert_layers.size() < model.layers),
          .mixture = asks("moe", model.has_experts()) || flags.has("--moe-layer-recompute"),
          .shared_experts = asks("shared_experts", model.mixture.shared_width > 0)};
}

Recompute read_recompute(const Flags& flags, const ModelSpec& model, Findings& findings) {
  constexpr std::string_view kOldMethod = "--activations-checkpoint-method";
  findings.at_most_one_of({kOldMethod, "--recompute-method"});
  const std::string granularity = flags.text("--recompute-granularity");
  const bool full =
      granularity == "full" || flags.has("--checkpoint-activations") || flags.has(kOldMethod);
  const bool selective = granularity == "selective" || flags.has("--recompute-activations") ||
                         flags.has("--moe-layer-recompute");
  if (full || !selective) findings.idle_without("--recompute-granularity selective", {kModules});
  if (!full) {
    findings.idle_without(
        "--recompute-granularity full",
        {"--recompute-method", "--recompute-num-layers", "--distribute-saved-activations"});
    if (!selective) return {};
    return {.mode = RecomputeMode::selective,
            .modules = read_recomputed_modules(flags, model, findings)};
  }
  if (selective) findings.warn("flags ask for both selective and full recomputation; full wins");
  const int64_t count = *flags.integer("--recompute-num-layers");
  if (model.layers > 0 && count > model.layers) {
    findings.problem("--recompute-num-layers {} is above --num-layers {}", count, model.layers);
  }
  const std::string method = flags.text(flags.has(kOldMethod) ? kOldMethod : "--recompute-method");
  return {method == "block" ? RecomputeMode::block : RecomputeMode::uniform, count};
}

}  // namespace

void check_machine(const Flags& flags, Findings& findings) {
  const std::string device = flags.text("--device");
  if (flags.text("--distributed-backend") == "nccl" &&
      (device == "cpu" || (device == "auto" && gpu_count() == 0))) {
    findings.note("--distributed-backend nccl: on CPU, ranks talk through TCP");
  }
}

int64_t replica_ranks(const Flags& flags) {
  const int64_t tp = *flags.integer(kTensorSize);
  const int64_t experts = *flags.integer("--expert-model-parallel-size") *
                          flags.integer("--expert-tensor-parallel-size").value_or(tp);
  const int64_t cp = *flags.integer(context_size_flag(flags));
  return std::lcm(tp * cp, experts) * *flags.integer(kPipelineSize);
}

int imagined_world_size(const Flags& flags) {
  const int64_t replica = replica_ranks(flags);
  if (!flags.has("--world-size") && replica > kMaxWorldSize) {
    fail<UsageError>("the parallel sizes need {} ranks, but a job has at most {}; lower them",
                     replica, kMaxWorldSize);
  }
  return static_cast<int>(flags.integer("--world-size").value_or(replica));
}

MeshShape read_mesh(const Flags& flags, int world_size, Findings& findings) {
  MeshShape mesh{static_cast<int>(*flags.integer(kTensorSize)),
                 static_cast<int>(*flags.integer(kPipelineSize))};
  read_context_axes(mesh, flags, findings);
  const int64_t replica = int64_t{mesh.tp} * mesh.cp * mesh.pp;
  if (world_size % replica == 0) {
    mesh.dp = static_cast<int>(world_size / replica);
    return mesh;
  }
  findings.problem(
      "{} {}{} with {} {} needs a multiple of {} ranks, but there {} {}; start more, for "
      "example with --nproc {}",
      kTensorSize, mesh.tp,
      mesh.cp > 1 ? fmt::format(" and {} {}", context_size_flag(flags), mesh.cp) : "",
      kPipelineSize, mesh.pp, replica, world_size == 1 ? "is" : "are", world_size,
      round_up(world_size, replica_ranks(flags)));
  if (replica > kMaxRanks) mesh.cp = mesh.cp_heads = 1;  // Later checks count the ranks in an int.
  return mesh;
}

DType read_dtype(const Flags& flags, const DeepSpeedFile& deepspeed, Findings& findings) {
  findings.at_most_one_of({"--fp16", "--bf16"});
  std::optional<DType> flagged;
  if (flags.has("--fp16")) flagged = DType::f16;
  if (flags.has("--bf16")) flagged = DType::bf16;

  std::optional<DType> filed;
  for (const auto& [key, dtype] :
       {std::pair{"fp16.enabled", DType::f16}, std::pair{"bf16.enabled", DType::bf16},
        std::pair{"bfloat16.enabled", DType::bf16}}) {
    if (deepspeed.text(key).empty()) continue;
    const bool on = deepspeed.is_on(key);
    if (flagged && on != (dtype == *flagged)) {
      findings.warn("{} is {}, but --{} is given; the flag wins", deepspeed.place(key), on,
                    name_of(*flagged));
    }
    if (on && filed && *filed != dtype) {
      findings.problem("{} is true, and so is fp16.enabled; keep one", deepspeed.place(key));
    }
    if (on && !flagged) findings.note("{} sets the precision", deepspeed.place(key));
    if (on) filed = dtype;
  }
  return flagged.value_or(filed.value_or(DType::f32));
}

void check_tensor_split(const ModelSpec& model, int tp, Findings& findings) {
  const auto check = [&](std::string_view flag, int64_t size) {
    if (size % tp == 0) return;
    findings.problem("{} {} is not a multiple of {} {}", flag, size, kTensorSize, tp);
  };
  check("--num-attention-heads", model.heads);
  if (model.kv_groups != model.heads) check("--num-query-groups", model.kv_groups);
  if (model.expert_layers.size() < model.layers) check("--ffn-hidden-size", model.ffn_hidden);
  check("--moe-shared-expert-intermediate-size", model.mixture.shared_width);
  if (!model.delta_net_layers.empty()) check("--linear-num-key-heads", model.delta_net.key_heads);
}

ExecutionConfig read_execution(const Flags& flags, const DeepSpeedFile& deepspeed,
                               const ModelSpec& model, const MeshShape& mesh, Findings& findings) {
  check_tensor_split(model, mesh.tp, findings);
  check_retro_layout(flags, model, mesh, findings);
  ExecutionConfig execution{.dtype = read_dtype(flags, deepspeed, findings),
                            .fp8 = read_fp8(flags, model, findings),
                            .sequence_parallel = flags.has("--sequence-parallel") && mesh.tp > 1,
                            .overlap_tensor_parallel = flags.has("--tp-comm-overlap"),
                            .pipeline = read_pipeline(flags, model, mesh.pp, findings),
                            .recompute = read_recompute(flags, model, findings)};
  if (model.has_experts()) execution.sequence_parallel = mesh.tp > 1;  // It changes no result.
  const RecomputeMode mode = execution.recompute.mode;
  execution.partition_saved_inputs =
      (mode == RecomputeMode::uniform || mode == RecomputeMode::block) &&
      (flags.has("--distribute-saved-activations") ||
       deepspeed.is_on("activation_checkpointing.partition_activations"));
  execution.context_exchanges = read_context_exchanges(flags, model, mesh, findings);
  read_vision_execution(execution, flags, model, mesh.tp, findings);
  return execution;
}

}  // namespace bevatron
