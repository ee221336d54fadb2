#include <algorithm>
#include <utility>

#include "base/numbers.h"
#include "config/flags/words.h"
#include "plan/plan.h"

namespace bevatron {
namespace {

std::string bytes(auto count) { return format_bytes(static_cast<double>(count)); }

/// Three digits are more than an estimate deserves.
std::string rough_seconds(double seconds) {
  if (seconds >= 100) return format_duration(seconds);
  return seconds < 1 ? fmt::format("{:.3g} ms", seconds * 1e3) : fmt::format("{:.3g} s", seconds);
}

std::string line(std::string_view label, std::string_view text) {
  return fmt::format("{:<12}{}\n", label, text);
}

std::string describe_experts(const Plan& plan) {
  const MeshShape& mesh = plan.config.mesh;
  if (!mesh.experts) return "";
  const ExpertGrid grid = *mesh.experts;
  const Mixture& mixture = plan.config.model.mixture;
  return line("experts", fmt::format("{} of {} for a token, so {} parameters are active",
                                     mixture.router.chosen, mixture.experts,
                                     format_count(plan.active_parameters))) +
         line("", fmt::format("a stage's {} = tensor {} x expert {} x data {}", mesh.stage_size(),
                              grid.tp, grid.ep, mesh.stage_size() / grid.size())) +
         line("imbalance", grid.ep == 1 ? "none matters, since every rank has all experts"
                                        : fmt::format("a rank's experts are assumed to get {:g} "
                                                      "times an even share (--expert-imbalance)",
                                                      plan.forecast.imbalance));
}

std::string describe_sharding(const TrainConfig& config) {
  constexpr std::string_view kParts[] = {"", "the optimizer's state",
                                         "gradients and the optimizer's state",
                                         "weights, gradients and the optimizer's state"};
  const OptimizerConfig& optimizer = config.optimizer;
  const MeshShape& mesh = config.mesh;
  if (optimizer.sharding == OptimizerSharding::none || mesh.dp * mesh.cp == 1) return "";
  std::string text = fmt::format("{}, over {} ranks", kParts[static_cast<int>(optimizer.sharding)],
                                 group_of(mesh, Group::shards).size);
  if (mesh.shard_copies > 1) {
    text += fmt::format(" in each of {} sets{}", mesh.shard_copies,
                        optimizer.copies_divide_state ? ", which divide the state again" : "");
  }
  return line("sharded", text);
}

std::string describe_run(const Plan& plan) {
  const TrainConfig& config = plan.config;
  const MeshShape& mesh = config.mesh;
  const RunSchedule& schedule = config.schedule;
  return line("model", fmt::format("{} parameters, {} of them trained, in {}{}",
                                   format_count(plan.parameters),
                                   plan.trainable_parameters == plan.parameters
                                       ? "all"
                                       : format_count(plan.trainable_parameters),
                                   name_of(config.execution.dtype),
                                   config.execution.fp8 ? " with fp8 products" : "")) +
         line("ranks",
              fmt::format("{} = tensor {}{} x pipeline {} x data {}", mesh.world_size(), mesh.tp,
                          mesh.cp > 1 ? fmt::format(" x context {}", mesh.cp) : "", mesh.pp,
                          mesh.dp)) +
         describe_sharding(config) + describe_experts(plan) +
         line("step", fmt::format("{} samples of {} tokens; each replica takes {} x {}",
                                  schedule.global_batch, plan.seq_length,
                                  schedule.global_batch / schedule.micro_batch / mesh.dp,
                                  schedule.micro_batch)) +
         (schedule.phases.size() > 1
              ? line("batch", fmt::format("that is the largest; the first step has {}",
                                          schedule.phases.front().size))
              : "");
}

std::string stage_table(const Forecast& forecast) {
  const auto row = [](const auto&... cells) {
    return fmt::format("{:<12}{:>11}{:>12}{:>12}{:>13}{:>12}{:>7}\n", cells...);
  };
  std::string text =
      row("per rank", "weights", "gradients", "optimizer", "activations", "peak", "busy");
  for (size_t number = 0; number < forecast.stages.size(); ++number) {
    const RankMemory& stage = forecast.stages[number];
    const double busy = forecast.busy_seconds[number] / forecast.estimated_seconds;
    text += row(fmt::format("stage {}", number), bytes(stage.weights), bytes(stage.gradients),
                bytes(stage.optimizer), bytes(stage.activations), bytes(stage.peak()),
                fmt::format("{:.0f}%", 100 * busy));
  }
  return text;
}

std::string describe_work(const Plan& plan) {
  const Forecast& forecast = plan.forecast;
  const Traffic& sent = forecast.traffic;
  const int ranks = plan.config.mesh.world_size();
  std::string text = line("FLOPs", fmt::format("{:.3e} a step by Megatron's count; {:.3e} are run",
                                               plan.model_flops, forecast.executed_flops));
  if (ranks == 1) return text;
  const std::string context = plan.config.mesh.cp > 1 ? ", context " + bytes(sent.cp) : "";
  text += line("traffic", fmt::format("tensor {}{}, pipeline {}, data {} from a rank in a step",
                                      bytes(sent.tp), context, bytes(sent.pp), bytes(sent.dp)));
  if (plan.config.mesh.experts) {
    text += line("", fmt::format("for the experts: all-to-all {}, data {}", bytes(sent.all_to_all),
                                 bytes(sent.expert_dp)));
  }
  if (plan.config.mesh.pp > 1) {
    text += line("bubble", fmt::format("{:.1f}% of a step", 100 * forecast.bubble));
  }
  return text + line("collectives", forecast.compared_ranks == ranks
                                        ? fmt::format("match on all {} ranks", ranks)
                                        : fmt::format("match on the {} ranks that were compared",
                                                      forecast.compared_ranks));
}

std::string describe_offloading(const Plan& plan) {
  const int64_t offloaded = plan.forecast.offloaded_bytes();
  if (offloaded == 0) return "";
  const int sharing = std::min(plan.hardware.network.ranks_per_host, plan.config.mesh.world_size());
  return line("host", fmt::format("{} of its memory for a rank's optimizer, so up to {} in a host",
                                  bytes(offloaded), bytes(offloaded * sharing)));
}

std::string describe_device(const Plan& plan) {
  const Forecast& forecast = plan.forecast;
  const Hardware& hardware = plan.hardware;
  std::vector<std::string> roomy;
  for (const Hardware& gpu : known_gpus()) {
    if (forecast.fits(gpu)) roomy.push_back(gpu.name);
  }
  const double seconds = forecast.estimated_seconds;
  const auto tokens = static_cast<double>(plan.config.schedule.global_batch * plan.seq_length);
  std::string estimate = fmt::format("about {} a step, or {} tokens/s", rough_seconds(seconds),
                                     format_count(std::llround(tokens / seconds)));
  return line("device",
              fmt::format("{}: {}, with {} needed of {} for a rank", hardware.name,
                          forecast.fits(hardware) ? "fits" : "does not fit",
                          bytes(forecast.bytes_on(hardware)), bytes(hardware.usable_bytes))) +
         describe_offloading(plan) +
         line("GPUs", roomy.empty() ? "none that is known has room"
                                    : "room on " + join_words(roomy, ", ")) +
         line("estimate", estimate + " (modelled, not measured)");
}

std::string layout_table(std::span<const Layout> layouts, const Hardware& hardware) {
  const bool offloads =
      std::ranges::any_of(layouts, [](auto& one) { return one.forecast.offloaded_bytes() > 0; });
  const auto row = [&](const auto& estimate, const auto& memory, const auto& host, const auto& data,
                       const auto& flags) {
    return fmt::format("{:>9}{:>12}{}{:>6}  {}\n", estimate, memory,
                       offloads ? fmt::format("{:>12}", host) : "", data, flags);
  };
  std::string text = row("estimate", "memory", "on host", "data", "flags");
  for (const auto& [config, flags, forecast] : layouts) {
    text += row(rough_seconds(forecast.estimated_seconds), bytes(forecast.bytes_on(hardware)),
                bytes(forecast.offloaded_bytes()), config.mesh.dp, flags);
  }
  return text;
}

}  // namespace

std::string advice_as_text(const LayoutAdvice& advice, int ranks, const Hardware& hardware) {
  const std::string cluster = fmt::format("{} x {}", ranks, hardware.name);
  std::string text = advice.layouts.empty()
                         ? fmt::format("No layout fits {}.\n", cluster)
                         : fmt::format("Layouts that fit {}, fastest first:\n{}", cluster,
                                       layout_table(advice.layouts, hardware));
  if (advice.fits_with_single_samples)
    text += "One would with --micro-batch-size 1, but that changes what this run computes.\n";
  bool follows_offloading = !advice.layouts.empty();
  for (const Layout& layout : advice.on_fewest_ranks) {
    text += fmt::format("The fewest that fit{} are {} x {}:\n{}",
                        std::exchange(follows_offloading, true) ? " without offloading" : "",
                        layout.config.mesh.world_size(), hardware.name,
                        layout_table({&layout, 1}, hardware));
  }
  if (advice.layouts.empty() && advice.on_fewest_ranks.empty()) {
    text += hardware.is_gpu() ? "Nor was one found for any other number of them.\n"
                              : "Its ranks share one machine's memory; to plan for GPUs, name one "
                                "with --device.\n";
  }
  return text;
}

std::string plan_as_text(const Plan& plan) {
  std::string text = describe_run(plan) + "\n" + stage_table(plan.forecast) + "\n" +
                     describe_work(plan) + describe_device(plan);
  if (!plan.advice) return text;
  return text + "\n" + advice_as_text(*plan.advice, plan.config.mesh.world_size(), plan.hardware);
}

}  // namespace bevatron
