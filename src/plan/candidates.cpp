#include "plan/candidates.h"

#include <algorithm>
#include <bit>
#include <set>

#include "base/numbers.h"

namespace bevatron {
namespace {

constexpr int kMaxStages = 32;
constexpr int kMaxChunks = 8;
constexpr int kMaxContextRanks = 128;
/// Products gain nothing from more tokens on a rank than this.
constexpr int64_t kAmpleTokens = 32'768;
/// A narrower share of an expert would run well below the rate that forecasts assume.
constexpr int64_t kLeastExpertWidth = 2048;

/// The sizes of groups of neighbouring ranks that never span two hosts.
std::vector<int> sizes_within_a_host(int ranks, int ranks_per_host) {
  std::vector<int> sizes;
  for (int size = 1; size <= std::min(ranks, ranks_per_host); ++size) {
    if (ranks % size == 0 && (ranks_per_host % size == 0 || ranks <= ranks_per_host))
      sizes.push_back(size);
  }
  return sizes;
}

/// Where layers do not divide evenly, the two stages that also hold the embedding and the output
/// layer take fewer. Nothing if even that leaves them none.
std::optional<PipelineSplit> split_into(int64_t layers, int stages, int chunks) {
  if (layers % chunks != 0) return std::nullopt;
  const int64_t units = layers / chunks;
  if (units % stages == 0) return PipelineSplit{chunks};
  const int64_t left = units - ceil_div(units, stages) * (stages - 2);
  if (left < 2) return std::nullopt;
  return PipelineSplit{chunks, ceil_div(left, 2) * chunks, left / 2 * chunks};
}

}  // namespace

bool batches_divide(const RunSchedule& schedule, int64_t round) {
  const auto& ramp = schedule.rampup;
  const auto divides = [&](int64_t size) { return size % round == 0; };
  return divides(schedule.global_batch) &&
         std::ranges::all_of(schedule.phases, divides, &BatchPhase::size) &&
         (!ramp || (ramp->start % round == 0 && ramp->increment % round == 0));
}

std::vector<MeshShape> candidate_meshes(const TrainConfig& run, int ranks, int ranks_per_host,
                                        int64_t least_tokens) {
  const int64_t most_context =
      std::clamp<int64_t>(run.schedule.seq_length / least_tokens, 1, kMaxContextRanks);
  std::vector<MeshShape> meshes;
  for (const int tp : sizes_within_a_host(ranks, ranks_per_host)) {
    for (int cp = 1; cp <= most_context; ++cp) {
      if (cp > ranks_per_host && !std::has_single_bit(static_cast<unsigned>(cp))) continue;
      for (int pp = 1; pp <= kMaxStages; ++pp) {
        const int dp = ranks / (tp * cp * pp);
        if (ranks % (tp * cp * pp) == 0 && batches_divide(run.schedule, dp))
          meshes.push_back({.tp = tp, .pp = pp, .dp = dp, .cp = cp});
      }
    }
  }
  return meshes;
}

std::vector<MeshShape> with_expert_grids(MeshShape mesh, const ModelSpec& model,
                                         int ranks_per_host) {
  if (!model.has_experts()) return {mesh};
  const Mixture& mixture = model.mixture;
  std::vector<MeshShape> meshes;
  for (const int tp : sizes_within_a_host(mesh.world_size(), ranks_per_host)) {
    if (tp > 1 && (mixture.width % tp != 0 || mixture.width / tp < kLeastExpertWidth)) continue;
    for (int ep = 1; ep <= mixture.experts; ++ep) {
      if (mixture.experts % ep != 0 || mesh.stage_size() % (tp * ep) != 0) continue;
      mesh.experts = ExpertGrid{tp, ep};
      meshes.push_back(mesh);
    }
  }
  std::ranges::stable_sort(meshes, {}, [](const MeshShape& one) { return one.experts->size(); });
  return meshes;
}

std::vector<int64_t> candidate_micro_batches(const RunSchedule& schedule, const MeshShape& mesh) {
  std::set<int64_t> sizes{1, schedule.micro_batch};
  for (int64_t size = 2; size * schedule.seq_length <= kAmpleTokens * mesh.cp; size *= 2)
    sizes.insert(size);
  std::erase_if(sizes, [&](int64_t size) { return !batches_divide(schedule, size * mesh.dp); });
  return {sizes.begin(), sizes.end()};
}

std::vector<PipelineSplit> candidate_splits(const TrainConfig& run, const MeshShape& mesh,
                                            int64_t micro_batch) {
  const bool interleaves =
      mesh.pp > 1 && batches_divide(run.schedule, micro_batch * mesh.dp * mesh.pp);
  std::vector<PipelineSplit> splits;
  for (int chunks = 1; chunks <= (interleaves ? kMaxChunks : 1); ++chunks) {
    if (const auto split = split_into(run.model.layers, mesh.pp, chunks)) splits.push_back(*split);
  }
  return splits;
}

std::vector<Sharding> candidate_shardings(const MeshShape& mesh, OptimizerSharding least,
                                          int ranks_per_host) {
  using enum OptimizerSharding;
  constexpr int kHostsGrowBy = 4;
  const int replicas = mesh.dp * mesh.cp;
  const bool copies_experts = mesh.experts && mesh.experts->size() < mesh.stage_size();
  if (replicas == 1 && !copies_experts) return {{least}};
  std::vector<Sharding> all;
  if (least <= state) all.push_back({state});
  for (const OptimizerSharding stage : {gradients, weights}) {
    if (stage < least) continue;
    // A set fills one host, or a few: what each microbatch sends then takes fewer and faster links.
    for (int size = std::max(ranks_per_host / mesh.tp, 1); size < replicas; size *= kHostsGrowBy) {
      if (size == 1 || replicas % size != 0) continue;
      for (const bool divide : {false, true}) all.push_back({stage, replicas / size, divide});
    }
    all.push_back({stage});
  }
  return all;
}

std::vector<Recompute> candidate_recomputations(int64_t layers_of_a_chunk) {
  constexpr int64_t kSteps = 8;
  std::vector<Recompute> all{{RecomputeMode::none, 0}};
  for (int64_t step = 1; step < kSteps; ++step) {
    const int64_t layers = layers_of_a_chunk * step / kSteps;
    if (layers > all.back().layers) all.push_back({RecomputeMode::block, layers});
  }
  all.push_back({RecomputeMode::uniform});
  return all;
}

}  // namespace bevatron
