#include "plan/layouts.h"

#include <algorithm>

#include "config/execution_settings.h"
#include "config/flags/flag_table.h"
#include "config/flags/words.h"
#include "config/schedule_settings.h"

namespace bevatron {
namespace {

constexpr int kMaxStages = 32;
/// Interleaving is tried where the bubble is at least this.
constexpr double kNotableBubble = 0.05;

/// The run's flags, with `layout` in place of those on parallelism and recomputation.
Flags with_layout(const Flags& flags, std::string_view layout) {
  std::vector<std::string> words;
  for (const Flags::Given& given : flags.given()) {
    if (given.spec->group == "Parallelism" || given.spec->group == "Recomputation") continue;
    words.push_back(given.spelling);
    words.insert(words.end(), given.values.begin(), given.values.end());
  }
  for (const std::string_view word : split_words(layout)) words.emplace_back(word);
  return {Command::plan, std::move(words)};
}

class LayoutSearch {
 public:
  LayoutSearch(const Flags& flags, const TrainConfig& config, std::span<const Sample> samples,
               const Hardware& hardware)
      : flags_(flags), config_(config), samples_(samples), hardware_(hardware) {}

  /// The best variant of `mesh` that fits, if any does.
  std::optional<Layout> best_of(const MeshShape& mesh) const {
    std::string base =
        fmt::format("--tensor-model-parallel-size {} --pipeline-model-parallel-size {}{}", mesh.tp,
                    mesh.pp, mesh.dp > 1 ? " --use-distributed-optimizer" : "");
    if (mesh.tp > 1 && configure(mesh, base + " --sequence-parallel"))
      base += " --sequence-parallel";
    std::optional<Layout> layout = try_out(mesh, base);
    if (!layout) return std::nullopt;
    const auto& stages = layout->forecast.stages;
    if (std::ranges::max(stages, {}, &RankMemory::state).state() > hardware_.usable_bytes) {
      return std::nullopt;
    }
    if (!fits(layout)) layout = try_out(mesh, base += " --recompute-granularity full");
    if (!fits(layout)) return std::nullopt;
    if (layout->forecast.bubble < kNotableBubble) return layout;

    const auto interleaved = try_out(mesh, base + " --num-virtual-stages-per-pipeline-rank 2");
    return fits(interleaved) &&
                   interleaved->forecast.estimated_seconds < layout->forecast.estimated_seconds
               ? interleaved
               : layout;
  }

 private:
  bool fits(const std::optional<Layout>& layout) const {
    return layout && layout->forecast.fits(hardware_);
  }

  /// Nothing if `train` would refuse that layout.
  std::optional<TrainConfig> configure(const MeshShape& mesh, std::string_view layout) const {
    const Flags flags = with_layout(flags_, layout);
    Findings findings(flags);
    const DeepSpeedFile deepspeed = read_deepspeed_file(flags, findings);
    TrainConfig config = config_;
    config.mesh = mesh;
    config.execution = read_execution(flags, deepspeed, config.model, mesh, findings);
    config.optimizer.sharding = std::max(config.optimizer.sharding, OptimizerSharding::state);
    if (config.execution.pipeline.chunks_per_rank > 1) {
      check_interleaving(config.schedule, mesh, findings);
    }
    return findings.clean() ? std::optional(std::move(config)) : std::nullopt;
  }

  std::optional<Layout> try_out(const MeshShape& mesh, const std::string& layout) const {
    const std::optional<TrainConfig> config = configure(mesh, layout);
    if (!config) return std::nullopt;
    return Layout{mesh, layout, forecast_run(*config, samples_, hardware_, Coverage::one_pipeline)};
  }

  const Flags& flags_;
  const TrainConfig& config_;
  std::span<const Sample> samples_;
  const Hardware& hardware_;
};

/// Whether every global batch of the run deals out evenly to `replicas`.
bool batches_divide(const RunSchedule& schedule, int replicas) {
  const int64_t round = schedule.micro_batch * replicas;
  const auto& ramp = schedule.rampup;
  return schedule.global_batch % round == 0 &&
         (!ramp || (ramp->start % round == 0 && ramp->increment % round == 0));
}

}  // namespace

std::vector<Layout> rank_layouts(const Flags& flags, const TrainConfig& config,
                                 std::span<const Sample> samples, const Hardware& hardware) {
  const LayoutSearch search(flags, config, samples, hardware);
  const int ranks = config.mesh.world_size();
  std::vector<Layout> layouts;
  // A layer's shards stay on one host.
  for (int tp = 1; tp <= hardware.network.ranks_per_host; ++tp) {
    if (hardware.network.ranks_per_host % tp != 0 && ranks > hardware.network.ranks_per_host)
      continue;
    for (int pp = 1; pp <= kMaxStages; ++pp) {
      if (ranks % (tp * pp) != 0 || !batches_divide(config.schedule, ranks / (tp * pp))) continue;
      if (auto layout = search.best_of({tp, pp, ranks / (tp * pp)})) {
        layouts.push_back(std::move(*layout));
      }
    }
  }
  std::ranges::stable_sort(layouts, {}, [](auto& one) { return one.forecast.estimated_seconds; });
  return layouts;
}

}  // namespace bevatron
