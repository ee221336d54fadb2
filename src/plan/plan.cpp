#include "plan/plan.h"

#include "base/numbers.h"
#include "config/configs.h"
#include "config/device.h"
#include "config/execution_settings.h"
#include "config/gpus.h"
#include "models/vision/tensors.h"
#include "plan/layout_flags.h"
#include "train/largest_batch.h"

namespace bevatron {
namespace {

constexpr std::string_view kUsualGpu = "h100";
constexpr int64_t kUsualLayouts = 5;

/// A capacity bounds the load that is assumed by default.
void assume_imbalance(const Flags& flags, TrainConfig& config) {
  double& imbalance = config.execution.assumed_imbalance;
  const double capacity = config.model.mixture.balancing.capacity;
  if (capacity > 0) imbalance = std::clamp(capacity, 1.0, imbalance);
  imbalance = flags.real("--expert-imbalance").value_or(imbalance);
}

Hardware choose_hardware(const Flags& flags, const TrainConfig& config,
                         std::span<const Sample> samples, int ranks) {
  const std::string device = flags.text("--device");
  if (auto gpu = find_gpu(device)) return *gpu;
  if (device == "cuda" || (device != "cpu" && gpu_count() > 0)) return *find_gpu(kUsualGpu);

  const auto threads = static_cast<int>(flags.integer("--threads").value_or(0));
  RuntimeConfig runtime{.device = DeviceChoice::cpu};
  const int cores = threads_per_rank({}, process_environment());
  runtime.threads =
      threads > 0 ? static_cast<int>(std::min<int64_t>(int64_t{threads} * ranks, cores)) : cores;
  const auto backend = make_backend(runtime, config.execution.dtype, {});
  const int64_t available = backend->memory_available();
  if (device != "cpu" &&
      forecast_run(config, samples, {}, Coverage::one_pipeline).peak_bytes() > available / ranks) {
    return *find_gpu(kUsualGpu);
  }
  return share_of(*backend, config.execution.dtype, ranks);
}

void count_model(Plan& plan, std::span<const Sample> samples) {
  const TrainConfig& config = plan.config;
  plan.parameters = parameter_count(config.model);
  plan.trainable_parameters = trainable_parameter_count(config.model, config.execution.frozen);
  plan.active_parameters = active_parameter_count(config.model);

  // A step of the run is so many repeats of these.
  const std::vector largest{largest_sample(config, longest_step(config.schedule))};
  const int64_t count = samples.empty() ? 1 : config.schedule.micro_batch;
  int64_t tokens = 0;
  double flops = 0;
  for (const Sample& sample : samples.empty() ? std::span(largest) : samples) {
    tokens += std::ssize(sample.tokens);
    flops += flops_per_sample(config.model, std::ssize(sample.tokens));
    if (sample.tiles.empty()) continue;
    flops += vision_flops_per_tile(config.model, config.execution.frozen) *
             static_cast<double>(sample.tiles.size());
  }
  plan.seq_length = ceil_div(tokens, count);
  plan.model_flops =
      flops * static_cast<double>(config.schedule.global_batch) / static_cast<double>(count);
}

bool names_cluster(const Flags& flags) {
  return find_gpu(flags.text("--device")) && flags.has("--world-size");
}

/// The plan of the layout that the flags give. It has no advice.
Plan forecast_plan(TrainConfig config, std::span<const Sample> samples, const Hardware& hardware,
                   const Log& log) {
  Plan plan{.config = std::move(config), .hardware = hardware};
  count_model(plan, samples);
  const Forecast& forecast = plan.forecast =
      forecast_run(plan.config, samples, hardware, Coverage::all_ranks);
  discount_imbalance(plan.forecast, plan.config, samples);
  const auto bytes = [](int64_t count) { return format_bytes(static_cast<double>(count)); };
  if (!forecast.fits(hardware)) {
    log.warn("the run does not fit {}: a rank needs {}, and has {}", hardware.name,
             bytes(forecast.bytes_on(hardware)), bytes(hardware.usable_bytes));
  }
  if (forecast.offloaded_bytes() > hardware.host_bytes) {
    log.warn(
        "offloading takes {} of the host's memory for each GPU, and the usual server has {}; check "
        "yours, or lower --optimizer-offload-fraction",
        bytes(forecast.offloaded_bytes()), bytes(hardware.host_bytes));
  }
  return plan;
}

Plan plan_given_layout(const Flags& flags, TrainConfig config, const Log& log) {
  const int ranks = config.mesh.world_size();
  assume_imbalance(flags, config);
  const std::vector<Sample> samples = fullest_microbatch(config);
  const Hardware hardware = choose_hardware(flags, config, samples, ranks);
  Plan plan = forecast_plan(std::move(config), samples, hardware, log);
  const bool needs_advice =
      hardware.is_gpu() && flags.has("--world-size") && !plan.forecast.fits(hardware);
  const int64_t listed =
      flags.integer("--layouts").value_or(names_cluster(flags) || needs_advice ? kUsualLayouts : 0);
  if (listed > 0)
    plan.advice = advise_layouts(flags, plan.config, samples, hardware, ranks, listed);
  return plan;
}

/// The run without its layout: on all of the ranks, or if its batch does not allow that, on one.
std::optional<TrainConfig> config_without_layout(const Flags& flags, int ranks) {
  for (const int replicas : {ranks, 1}) {
    try {
      return train_config(with_layout(flags, ""), replicas, Log());
    } catch (const UsageError&) {
      continue;  // The caller has the error of the flags as they were given.
    }
  }
  return std::nullopt;
}

/// For flags that `train` refuses, where the user has asked for layouts and not for that one.
Plan plan_fastest_layout(const Flags& flags, int ranks, const UsageError& refusal, const Log& log) {
  const int64_t listed =
      flags.integer("--layouts")
          .value_or(names_cluster(flags) && !has_layout(flags) ? kUsualLayouts : 0);
  std::optional<TrainConfig> run = listed > 0 ? config_without_layout(flags, ranks) : std::nullopt;
  if (!run) throw refusal;
  assume_imbalance(flags, *run);
  const std::vector<Sample> samples = fullest_microbatch(*run);
  const Hardware hardware = choose_hardware(flags, *run, samples, ranks);
  LayoutAdvice advice = advise_layouts(flags, *run, samples, hardware, ranks, listed);
  if (advice.layouts.empty()) {
    std::string text = advice_as_text(advice, ranks, hardware);
    text.pop_back();
    fail<UsageError>("{}\n{}", refusal.what(), text);
  }
  log.warn(
      "this plan is for the fastest layout below, since `train` would refuse the flags alone: {}",
      refusal.what());
  TrainConfig config = train_config(with_layout(flags, advice.layouts.front().flags), ranks, log);
  assume_imbalance(flags, config);
  Plan plan = forecast_plan(config, fullest_microbatch(config), hardware, log);
  plan.advice = std::move(advice);
  return plan;
}

Plan plan_some_layout(const Flags& flags, const Log& log) {
  const int ranks = imagined_world_size(flags);
  TrainConfig config;
  try {
    config = train_config(flags, ranks, log);
  } catch (const UsageError& refusal) {
    return plan_fastest_layout(flags, ranks, refusal, log);
  }
  return plan_given_layout(flags, std::move(config), log);
}

}  // namespace

Plan make_plan(const Flags& flags, const Log& log) {
  std::vector<std::string> warnings;
  const Log kept([&](std::string_view line) { log.info("{}", line); },
                 [&](std::string_view line) {
                   log.warn("{}", line);
                   warnings.emplace_back(line);
                 });
  Plan plan = plan_some_layout(flags, kept);
  plan.warnings = std::move(warnings);
  return plan;
}

}  // namespace bevatron
