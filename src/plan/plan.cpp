#include "plan/plan.h"

#include "base/numbers.h"
#include "config/configs.h"
#include "config/device.h"
#include "config/execution_settings.h"
#include "config/gpus.h"
#include "models/vision/tensors.h"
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
                         std::span<const Sample> samples) {
  const std::string device = flags.text("--device");
  if (auto gpu = find_gpu(device)) return *gpu;
  if (device == "cuda" || (device != "cpu" && gpu_count() > 0)) return *find_gpu(kUsualGpu);

  const int ranks = config.mesh.world_size();
  const auto threads = static_cast<int>(flags.integer("--threads").value_or(0));
  RuntimeConfig runtime{.device = DeviceChoice::cpu};
  const int cores = threads_per_rank({}, process_environment());
  runtime.threads =
      threads > 0 ? static_cast<int>(std::min<int64_t>(int64_t{threads} * ranks, cores)) : cores;
  const auto backend = make_backend(runtime, DType::f32, {});
  const int64_t available = backend->memory_available();
  if (device != "cpu" &&
      forecast_run(config, samples, {}, Coverage::one_pipeline).peak_bytes() > available / ranks) {
    return *find_gpu(kUsualGpu);
  }
  return share_of(backend->description(), available, backend->measure_limits(), ranks);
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

}  // namespace

Plan make_plan(const Flags& flags, const Log& log) {
  Plan plan;
  const Log kept([&](std::string_view line) { log.info("{}", line); },
                 [&](std::string_view line) {
                   log.warn("{}", line);
                   plan.warnings.emplace_back(line);
                 });
  plan.config = train_config(flags, imagined_world_size(flags), kept);
  assume_imbalance(flags, plan.config);
  const std::vector<Sample> samples = fullest_microbatch(plan.config);
  count_model(plan, samples);
  plan.hardware = choose_hardware(flags, plan.config, samples);
  plan.forecast = forecast_run(plan.config, samples, plan.hardware, Coverage::all_ranks);
  discount_imbalance(plan.forecast, plan.config, samples);
  if (!plan.forecast.fits(plan.hardware)) {
    kept.warn("the run does not fit {}: a rank needs {}, and has {}", plan.hardware.name,
              format_bytes(static_cast<double>(plan.forecast.bytes_on(plan.hardware))),
              format_bytes(static_cast<double>(plan.hardware.usable_bytes)));
  }

  const bool names_cluster = find_gpu(flags.text("--device")) && flags.has("--world-size");
  const int64_t listed = flags.integer("--layouts").value_or(names_cluster ? kUsualLayouts : 0);
  if (listed > 0) plan.layouts = rank_layouts(flags, plan.config, samples, plan.hardware, listed);
  return plan;
}

}  // namespace bevatron
