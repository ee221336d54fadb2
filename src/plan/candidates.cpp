#include "plan/candidates.h"

#include "base/numbers.h"

namespace bevatron {
namespace {

constexpr int kMaxStages = 32;

/// Whether every global batch of the run deals out evenly to `replicas`.
bool batches_divide(const RunSchedule& schedule, int replicas) {
  const int64_t round = schedule.micro_batch * replicas;
  const auto& ramp = schedule.rampup;
  return schedule.global_batch % round == 0 &&
         (!ramp || (ramp->start % round == 0 && ramp->increment % round == 0));
}

/// The sizes of groups of neighbouring ranks that never span two hosts.
std::vector<int> sizes_within_a_host(int ranks, int ranks_per_host) {
  std::vector<int> sizes;
  for (int size = 1; size <= ranks_per_host; ++size) {
    if (ranks % size == 0 && (ranks_per_host % size == 0 || ranks <= ranks_per_host))
      sizes.push_back(size);
  }
  return sizes;
}

/// Where layers do not divide evenly, the two stages that also hold the embedding and the output
/// layer take fewer. Nothing if even that leaves them none.
std::string end_stage_flags(int64_t layers, int stages) {
  const int64_t each = ceil_div(layers, stages);
  const int64_t left = layers - each * (stages - 2);
  if (layers % stages == 0 || left < 2) return "";
  int64_t first = ceil_div(left, 2);
  if (each % 2 == 0 && left % 4 == 2 && left > 2) ++first;  // Even counts can be interleaved.
  return fmt::format(
      " --decoder-first-pipeline-num-layers {} --decoder-last-pipeline-num-layers {}", first,
      left - first);
}

}  // namespace

std::vector<MeshShape> candidate_meshes(const TrainConfig& config, int ranks_per_host) {
  const int ranks = config.mesh.world_size();
  std::vector<MeshShape> meshes;
  for (const int tp : sizes_within_a_host(ranks, ranks_per_host)) {
    for (int pp = 1; pp <= kMaxStages; ++pp) {
      const int dp = ranks / (tp * pp);
      if (ranks % (tp * pp) == 0 && batches_divide(config.schedule, dp))
        meshes.push_back({tp, pp, dp});
    }
  }
  return meshes;
}

std::vector<MeshShape> with_expert_grids(MeshShape mesh, const ModelSpec& model,
                                         int ranks_per_host) {
  if (!model.has_experts()) return {mesh};
  const int stage = mesh.tp * mesh.dp;
  std::vector<MeshShape> meshes;
  for (const int tp : sizes_within_a_host(mesh.world_size(), ranks_per_host)) {
    if (model.mixture.width % tp != 0) continue;
    for (int ep = 1; ep <= model.mixture.experts; ++ep) {
      if (model.mixture.experts % ep != 0 || stage % (tp * ep) != 0) continue;
      mesh.experts = ExpertGrid{tp, ep};
      meshes.push_back(mesh);
    }
  }
  return meshes;
}

std::string mesh_flags(const MeshShape& mesh, int64_t layers) {
  std::string flags = fmt::format(
      "--tensor-model-parallel-size {} --pipeline-model-parallel-size {}", mesh.tp, mesh.pp);
  if (const auto grid = mesh.experts) {
    flags += fmt::format(" --expert-model-parallel-size {} --expert-tensor-parallel-size {}",
                         grid->ep, grid->tp);
  }
  return flags + end_stage_flags(layers, mesh.pp);
}

}  // namespace bevatron
