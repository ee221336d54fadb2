#include "plan/layouts.h"

#include <algorithm>
#include <limits>
#include <map>

#include "config/execution_settings.h"
#include "config/flags/flag_table.h"
#include "config/flags/words.h"
#include "config/schedule_settings.h"
#include "plan/candidates.h"
#include "plan/sketch.h"

namespace bevatron {
namespace {

/// Interleaving is tried where the bubble is at least this.
constexpr double kNotableBubble = 0.05;
/// Shares of the memory: a sketch beyond the first rules a layout out, and one within the second
/// rules out the slower forms of the same mesh.
constexpr double kNeverFits = 1.05;
constexpr double kSurelyFits = 0.85;
/// Once it has enough layouts, the search rehearses more only up to this rehearsal_cost() in all.
constexpr int64_t kSearchBudget = 20'000;

/// The run's flags, with `layout` in place of those on parallelism and recomputation.
Flags with_layout(const Flags& flags, std::string_view layout) {
  std::vector<std::string> words;
  for (const Flags::Given& given : flags.given()) {
    const std::string_view group = given.spec->group;
    if (group == "Parallelism" || group == "Expert parallelism" || group == "Recomputation")
      continue;
    words.push_back(given.spelling);
    words.insert(words.end(), given.values.begin(), given.values.end());
  }
  for (const std::string_view word : split_words(layout)) words.emplace_back(word);
  return {Command::plan, std::move(words)};
}

/// What one copy of the experts' weights and gradients takes at least.
double least_expert_bytes(const TrainConfig& config) {
  const bool whole_gradients = config.optimizer.sharding != OptimizerSharding::gradients;
  const int64_t each =
      size_of(config.execution.dtype) + (whole_gradients ? size_of(DType::f32) : 0);
  const int64_t idle = parameter_count(config.model) - active_parameter_count(config.model);
  return config.model.vision ? 0 : static_cast<double>(idle * each);  // Those may be frozen.
}

/// A layout that may fit, going by its sketch.
struct Prospect {
  MeshShape mesh;
  std::string flags;
  std::optional<Sketch> sketch;

  double seconds() const { return sketch ? sketch->seconds : 0; }
};

class LayoutSearch {
 public:
  LayoutSearch(const Flags& flags, const TrainConfig& config, std::span<const Sample> samples,
               const Hardware& hardware)
      : flags_(flags), config_(config), samples_(samples), hardware_(hardware) {}

  /// Sketches every layout, and rehearses the most promising. Of those that differ only in their
  /// experts' grid or in recomputation, the first that fits stands for all.
  std::vector<Layout> find(int64_t wanted) {
    std::vector<Layout> layouts;
    // By tensor and pipeline size: how much more memory than its sketch the last layout took.
    std::map<std::pair<int, int>, double> underrated;
    for (const auto& [mesh, flags, sketch] : prospects()) {
      if (sketch && std::ssize(layouts) >= wanted && spent_ > kSearchBudget) break;
      const std::pair sizes(mesh.tp, mesh.pp);
      const auto is_alike = [&](const Layout& found) {
        return std::pair(found.mesh.tp, found.mesh.pp) == sizes;
      };
      if (std::ranges::any_of(layouts, is_alike)) continue;
      if (sketch && underrated.contains(sizes) && sketch->peak_bytes + underrated[sizes] > room())
        continue;
      std::optional<Layout> layout = try_out(mesh, flags);
      if (!layout) continue;
      if (layout->forecast.fits(hardware_)) {
        layouts.push_back(interleaved_if_faster(std::move(*layout)));
      } else if (sketch) {
        underrated[sizes] =
            static_cast<double>(layout->forecast.bytes_on(hardware_)) - sketch->peak_bytes;
      }
    }
    std::ranges::stable_sort(layouts, {}, [](auto& one) { return one.forecast.estimated_seconds; });
    if (std::ssize(layouts) > wanted) layouts.resize(wanted);
    for (Layout& layout : layouts) {
      if (const auto config = configure(layout.mesh, layout.flags))
        discount_imbalance(layout.forecast, *config, samples_);
    }
    return layouts;
  }

 private:
  double room() const { return static_cast<double>(hardware_.usable_bytes); }

  std::vector<Prospect> prospects() const {
    std::vector<Prospect> all;
    for (const MeshShape& mesh : candidate_meshes(config_, hardware_.network.ranks_per_host))
      add_prospects(mesh, all);
    std::ranges::stable_sort(all, {}, &Prospect::seconds);
    return all;
  }

  /// For each grid of experts, without recomputation and then with it.
  void add_prospects(const MeshShape& plain, std::vector<Prospect>& all) const {
    const int host = hardware_.network.ranks_per_host;
    double to_beat = std::numeric_limits<double>::infinity();
    int exhausted_tp = 0;
    for (const MeshShape& mesh : with_expert_grids(plain, config_.model, host)) {
      const ExpertGrid grid = mesh.experts.value_or(ExpertGrid());
      if (grid.tp == exhausted_tp || least_expert_bytes_ / (mesh.pp * grid.size()) > room())
        continue;
      const std::string flags = usual_flags(mesh);
      for (const std::string& variant : {flags, flags + " --recompute-granularity full"}) {
        const std::optional<TrainConfig> config = configure(mesh, variant);
        if (!config) break;
        const std::optional<Sketch> sketch = sketch_run(*config, samples_, hardware_);
        if (!sketch) {
          all.push_back({mesh, variant});
          continue;
        }
        if (sketch->seconds >= to_beat) {
          // Spreading the experts over yet more hosts only sends more tokens between them.
          if (variant == flags && grid.size() > host) exhausted_tp = grid.tp;
          break;
        }
        if (sketch->peak_bytes <= room() * kNeverFits) all.push_back({mesh, variant, sketch});
        if (sketch->peak_bytes <= room() * kSurelyFits) to_beat = sketch->seconds;
        if (sketch->peak_bytes <= room() * kSurelyFits || sketch->state_bytes > room() * kNeverFits)
          break;
      }
    }
  }

  /// With the distributed optimizer and sequence parallelism, where they apply.
  std::string usual_flags(const MeshShape& mesh) const {
    std::string flags = mesh_flags(mesh, config_.model.layers);
    const bool copies_experts = mesh.experts && mesh.experts->size() < mesh.tp * mesh.dp;
    if (mesh.dp > 1 || copies_experts) flags += " --use-distributed-optimizer";
    if (mesh.tp > 1 && configure(mesh, flags + " --sequence-parallel"))
      flags += " --sequence-parallel";
    return flags;
  }

  Layout interleaved_if_faster(Layout layout) {
    if (layout.forecast.bubble < kNotableBubble) return layout;
    const std::optional<Layout> interleaved =
        try_out(layout.mesh, layout.flags + " --num-virtual-stages-per-pipeline-rank 2");
    const bool better = interleaved && interleaved->forecast.fits(hardware_) &&
                        interleaved->forecast.estimated_seconds < layout.forecast.estimated_seconds;
    return better ? *interleaved : layout;
  }

  /// Nothing if `train` would refuse that layout.
  std::optional<TrainConfig> configure(const MeshShape& mesh, std::string_view layout) const {
    const Flags flags = with_layout(flags_, layout);
    Findings findings(flags);
    const DeepSpeedFile deepspeed = read_deepspeed_file(flags, findings);
    TrainConfig config = config_;
    config.mesh = mesh;
    config.execution = read_execution(flags, deepspeed, config.model, mesh, findings);
    config.execution.assumed_imbalance = config_.execution.assumed_imbalance;
    config.optimizer.sharding = std::max(config.optimizer.sharding, OptimizerSharding::state);
    if (config.execution.pipeline.chunks_per_rank > 1) {
      check_interleaving(config.schedule, mesh, findings);
    }
    return findings.clean() ? std::optional(std::move(config)) : std::nullopt;
  }

  std::optional<Layout> try_out(const MeshShape& mesh, const std::string& layout) {
    const std::optional<TrainConfig> config = configure(mesh, layout);
    if (!config) return std::nullopt;
    spent_ += rehearsal_cost(*config);
    return Layout{mesh, layout, forecast_run(*config, samples_, hardware_, Coverage::one_pipeline)};
  }

  const Flags& flags_;
  const TrainConfig& config_;
  std::span<const Sample> samples_;
  const Hardware& hardware_;
  double least_expert_bytes_ = least_expert_bytes(config_);
  int64_t spent_ = 0;
};

}  // namespace

std::vector<Layout> rank_layouts(const Flags& flags, const TrainConfig& config,
                                 std::span<const Sample> samples, const Hardware& hardware,
                                 int64_t wanted) {
  return LayoutSearch(flags, config, samples, hardware).find(wanted);
}

}  // namespace bevatron
