#include "plan/forecast.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <set>

namespace bevatron {
namespace {

/// A few seconds' work.
constexpr int64_t kMaxRehearsedLayerPasses = 30'000;
/// What it takes to set a pipeline up, in the same unit for each layer.
constexpr int64_t kSetupPasses = 3;
/// A layer with experts counts twice, and once more for each so many ranks that trade tokens.
constexpr int kTradersPerPass = 32;
/// Any layer counts once more for each so many ranks that pass its keys round, or that its bf16
/// gradients go to.
constexpr int kRingStepsPerPass = 2;
constexpr int kShardsPerPass = 256;

/// The first-stage rank of each pipeline to rehearse.
std::vector<int> pipelines_of(const TrainConfig& config, Coverage coverage) {
  if (coverage == Coverage::one_pipeline) return {0};
  const MeshShape& mesh = config.mesh;
  const int pipelines = mesh.world_size() / mesh.pp;
  if (rehearsal_cost(config) > kMaxRehearsedLayerPasses / pipelines) {
    const std::set ends{0, mesh.tp - 1, mesh.tp * (mesh.cp - 1), pipelines - mesh.tp * mesh.cp};
    return {ends.begin(), ends.end()};
  }
  std::vector<int> all(pipelines);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

Traffic traffic_of(const Trace& trace, const MeshShape& mesh, const Rehearsal& rehearsal) {
  std::array<double, kGroups.size()> sent{};
  std::array<std::vector<double>, kGroups.size()> at_marks;
  for (const Moment& moment : trace.moments) {
    if (moment.kind == Moment::Kind::issue) {
      const Transfer& transfer = trace.transfers[moment.transfer];
      sent[static_cast<int>(transfer.group)] +=
          transfer.bytes_sent(group_of(mesh, transfer.group, trace.rank).size);
    } else if (moment.kind == Moment::Kind::mark) {
      for (size_t group = 0; group < sent.size(); ++group) at_marks[group].push_back(sent[group]);
    }
  }
  const auto along = [&](auto... groups) {
    return (rehearsal.per_step(at_marks[static_cast<int>(groups)]) + ...);
  };
  using enum Group;
  return {along(tensor),
          along(context, context_heads, context_ring),
          along(pipeline, pipeline_ends),
          along(batch, gradients, shards, shard_copies),
          along(experts),
          along(expert_copies, expert_shards, expert_shard_copies)};
}

Traffic most_of(const Traffic& a, const Traffic& b) {
  return {std::max(a.tp, b.tp),
          std::max(a.cp, b.cp),
          std::max(a.pp, b.pp),
          std::max(a.dp, b.dp),
          std::max(a.all_to_all, b.all_to_all),
          std::max(a.expert_dp, b.expert_dp)};
}

double bubble_of(const TrainConfig& config) {
  const int64_t passes = microbatches_per_rank(config) * config.execution.pipeline.chunks_per_rank;
  const int idle = config.mesh.pp - 1;
  return idle / static_cast<double>(passes + idle);
}

}  // namespace

int64_t Forecast::peak_bytes() const {
  return std::ranges::max(stages, {}, &RankMemory::peak).peak();
}

int64_t Forecast::offloaded_bytes() const {
  return std::ranges::max(stages, {}, &RankMemory::offloaded).offloaded;
}

int64_t Forecast::bytes_on(const Hardware& hardware) const {
  int64_t most = 0;
  for (const RankMemory& stage : stages) most = std::max(most, hardware.bytes_for(stage));
  return most;
}

Forecast forecast_run(const TrainConfig& config, std::span<const Sample> samples,
                      const Hardware& hardware, Coverage coverage) {
  const MeshShape& mesh = config.mesh;
  const Rehearsal rehearsal(config, samples, hardware.rates);
  Forecast forecast{.stages = std::vector<RankMemory>(mesh.pp),
                    .bubble = bubble_of(config),
                    .imbalance = std::min<double>(config.execution.assumed_imbalance,
                                                  mesh.experts.value_or(ExpertGrid()).ep)};
  std::vector<Trace> traces;
  for (const int first_rank : pipelines_of(config, coverage)) {
    auto fullest = forecast.stages.begin();
    for (RehearsedRank& rank : rehearsal.run_pipeline(first_rank)) {
      if (rank.memory.peak() > fullest->peak()) *fullest = rank.memory;
      ++fullest;
      if (first_rank == 0) forecast.busy_seconds.push_back(rehearsal.per_step(rank.busy_seconds));
      forecast.executed_flops += rehearsal.per_step(rank.flops);
      forecast.traffic = most_of(forecast.traffic, traffic_of(rank.trace, mesh, rehearsal));
      traces.push_back(std::move(rank.trace));
    }
  }
  forecast.compared_ranks = static_cast<int>(traces.size());
  forecast.executed_flops *= static_cast<double>(mesh.world_size()) / forecast.compared_ranks;
  forecast.estimated_seconds = rehearsal.per_step(replay(mesh, traces, hardware.network));
  return forecast;
}

void discount_imbalance(Forecast& forecast, const TrainConfig& config,
                        std::span<const Sample> samples) {
  if (forecast.imbalance == 1) return;
  // Every microbatch has the same FLOPs, so the fewest that the schedule allows will do.
  const int64_t fewest = config.execution.pipeline.chunks_per_rank > 1 ? config.mesh.pp : 1;
  TrainConfig even = config;
  even.execution.assumed_imbalance = 1;
  even.schedule.fix_batch(fewest * config.schedule.micro_batch * config.mesh.dp);
  const double flops = forecast_run(even, samples, {}, Coverage::one_pipeline).executed_flops;
  forecast.executed_flops =
      flops * static_cast<double>(microbatches_per_rank(config)) / static_cast<double>(fewest);
}

int64_t rehearsal_cost(const TrainConfig& config) {
  const int traders = config.mesh.experts.value_or(ExpertGrid()).size();
  const bool only_trades = config.execution.context_exchange(0) == ContextExchange::a2a;
  const int ring = only_trades ? 1 : config.mesh.cp / config.mesh.cp_heads;
  const int shards =
      config.optimizer.narrow_gradients ? group_of(config.mesh, Group::shards).size : 1;
  const int64_t pass =
      config.model.layers * (1 + ring / kRingStepsPerPass + shards / kShardsPerPass) +
      config.model.expert_layers.size() * (1 + traders / kTradersPerPass);
  const std::vector<int64_t> steps = rehearsed_steps(config);
  return pass * std::reduce(steps.begin(), steps.end(), kSetupPasses);
}

}  // namespace bevatron
