#include "config/sharding_settings.h"

#include <algorithm>

namespace bevatron {
namespace {

constexpr std::string_view kStageKey = "zero_optimization.stage";
constexpr std::string_view kInstances = "--num-distributed-optimizer-instances";
/// A ring's message is a bucket over its ranks, and much smaller ones waste a GPU's links.
constexpr int64_t kBucketElementsPerRank = int64_t{1} << 18;

/// The most that any flag or key asks for.
OptimizerSharding read_stage(const Flags& flags, const DeepSpeedFile& deepspeed,
                             Findings& findings) {
  constexpr std::string_view kStrategy = "--data-parallel-sharding-strategy";
  if (!flags.has("--deepspeed")) findings.idle_without("--deepspeed", {"--zero-stage"});
  deepspeed.over_flag("--zero-stage", kStageKey, findings);
  auto stage = flags.has("--use-torch-fsdp2")
                   ? OptimizerSharding::weights
                   : static_cast<OptimizerSharding>(zero_stage(flags, deepspeed));
  if (flags.has("--use-megatron-fsdp")) {
    stage = std::max(stage, flags.choice<OptimizerSharding>(kStrategy));
  } else if (flags.text(kStrategy) != "no_shard") {
    findings.idle_without("--use-megatron-fsdp", {kStrategy});
  }
  const bool distributed = flags.has("--use-distributed-optimizer");
  return distributed ? std::max(stage, OptimizerSharding::state) : stage;
}

int read_shard_copies(const Flags& flags, const DeepSpeedFile& deepspeed, int ranks,
                      Findings& findings) {
  constexpr std::string_view kShardSize = "zero_optimization.mics_shard_size";
  const int64_t size = deepspeed.integer(kShardSize).value_or(0);
  const bool by_size = size > 0 && !flags.has(kInstances);
  const int64_t given = by_size ? size : *flags.integer(kInstances);
  if (by_size && size >= ranks) return 1;
  if (ranks % given == 0) return static_cast<int>(by_size ? ranks / size : given);
  findings.problem(
      "{} is {}, which does not divide the {} data- and context-parallel ranks; change it, or the "
      "number of ranks",
      by_size ? deepspeed.place(kShardSize) : std::string(kInstances), given, ranks);
  return 1;
}

/// Sharded gradients travel after every microbatch. That costs little within a host, and in bf16
/// nothing more than fp32 would once a step if there are at most two.
bool shards_gradients_cheaply(const TrainConfig& config) {
  constexpr int kRanksOfAHost = 8;
  const MeshShape& mesh = config.mesh;
  const int set = mesh.stage_size() / mesh.shard_copies;
  const RunSchedule& schedule = config.schedule;
  return set > mesh.tp &&
         (set <= kRanksOfAHost || schedule.global_batch <= 2 * schedule.micro_batch * mesh.dp);
}

/// Rounding to nearest drops a change of less than half a last place.
void check_variance_moves(StateFormat format, const Flags& flags, Findings& findings) {
  constexpr double kHalfPlaces[] = {0, 0x1p-8, 0x1p-11, 0x1p-4};
  const double beta = *flags.real("--adam-beta2");
  if (1 - beta >= kHalfPlaces[static_cast<int>(format)]) return;
  findings.warn(
      "--exp-avg-sq-dtype {} rounds away most of the variance's changes at --adam-beta2 {}, which "
      "distorts the size of Adam's steps; keep it wider, or lower that",
      flags.text("--exp-avg-sq-dtype"), beta);
}

StateFormat read_master_format(const Flags& flags, DType weights) {
  std::string name = flags.text("--main-params-dtype");
  if (name == "auto") name = name_of(weights);
  if (name != "fp32") return name == "bf16" ? StateFormat::bf16 : StateFormat::fp16;
  const bool splits = flags.has("--use-precision-aware-optimizer") && weights == DType::bf16;
  return splits ? StateFormat::remainder : StateFormat::fp32;
}

double read_offloaded_share(const Flags& flags, const DeepSpeedFile& deepspeed,
                            Findings& findings) {
  constexpr std::string_view kFraction = "--optimizer-offload-fraction";
  if (flags.has("--optimizer-cpu-offload") || deepspeed.is_on("zero_optimization.cpu_offload") ||
      deepspeed.text("zero_optimization.offload_optimizer.device") == "cpu") {
    return *deepspeed.over_flag(kFraction, "zero_optimization.offload_optimizer.ratio", findings);
  }
  findings.idle_without("--optimizer-cpu-offload", {kFraction});
  return 0;
}

StateStorage read_storage(const TrainConfig& config, const Flags& flags,
                          const DeepSpeedFile& deepspeed, Findings& findings) {
  StateStorage storage{.master = read_master_format(flags, config.execution.dtype),
                       .offloaded = read_offloaded_share(flags, deepspeed, findings)};
  for (const std::string_view flag : {"--exp-avg-dtype", "--exp-avg-sq-dtype"}) {
    if (config.optimizer.rule->divisor) {  // Adam, alone or beside Muon.
      storage.states.push_back(flags.choice<StateFormat>(flag));
    } else if (flags.text(flag) != "fp32") {
      findings.problem("{} {} is for Adam's state, but --optimizer is {}; remove it", flag,
                       flags.text(flag), flags.text("--optimizer"));
    }
  }
  if (!storage.states.empty()) check_variance_moves(storage.states.back(), flags, findings);
  return storage;
}

}  // namespace

int zero_stage(const Flags& flags, const DeepSpeedFile& deepspeed) {
  if (!flags.has("--deepspeed")) return 0;
  if (flags.overrides("--zero-stage")) return static_cast<int>(*flags.integer("--zero-stage"));
  return static_cast<int>(
      deepspeed.integer(kStageKey).value_or(flags.integer("--zero-stage").value_or(0)));
}

void read_sharding(TrainConfig& config, const Flags& flags, const DeepSpeedFile& deepspeed,
                   Findings& findings) {
  OptimizerConfig& optimizer = config.optimizer;
  const int ranks = config.mesh.dp * config.mesh.cp;
  optimizer.sharding = read_stage(flags, deepspeed, findings);
  optimizer.narrow_gradients = flags.has("--grad-reduce-in-bf16") ||
                               flags.text("--main-grads-dtype") == "bf16" ||
                               flags.text("--megatron-fsdp-grad-comm-dtype") == "bf16";
  optimizer.shard_what_must_be();
  if (optimizer.sharding != OptimizerSharding::none) {
    config.mesh.shard_copies = read_shard_copies(flags, deepspeed, ranks, findings);
  } else if (*flags.integer(kInstances) > 1) {
    findings.idle_without("--use-distributed-optimizer", {kInstances});
  }
  if (optimizer.narrow_gradients && optimizer.sharding == OptimizerSharding::state &&
      shards_gradients_cheaply(config)) {
    optimizer.sharding = OptimizerSharding::gradients;
    findings.note(
        "gradients that travel in bf16 are also sharded, which saves the memory that bf16 sums "
        "would");
  }
  optimizer.copies_divide_state = flags.text("--outer-dp-sharding-strategy") == "optim";
  if (optimizer.copies_divide_state && config.mesh.shard_copies == 1)
    findings.idle_without("several sets of shards", {"--outer-dp-sharding-strategy"});
  optimizer.bucket_elements =
      flags.integer("--ddp-bucket-size")
          .value_or(std::max(BucketPolicy().elements, kBucketElementsPerRank * ranks));
  optimizer.storage = read_storage(config, flags, deepspeed, findings);
}

}  // namespace bevatron
