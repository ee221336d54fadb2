#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>

#include "comm/communicator.h"

namespace bevatron {

/// A second way to divide the tp x dp ranks of a pipeline stage, for its experts. What these two
/// axes leave over holds copies.
struct ExpertGrid {
  int tp = 1;  ///< Ranks that share one expert.
  int ep = 1;  ///< Sets of ranks that have different experts.

  int size() const { return tp * ep; }
};

/// Ranks per axis.
struct MeshShape {
  int tp = 1;
  int pp = 1;
  int dp = 1;
  std::optional<ExpertGrid> experts;  ///< Only for a model that has them.

  int world_size() const { return tp * pp * dp; }
};

/// In Megatron's order: from one rank to the next, the first varies fastest. The last two divide
/// the same ranks as the first two.
enum class Axis { tensor, data, pipeline, experts, expert_data };

/// What a group of ranks is for.
enum class Group {
  world,
  tensor,
  batch,
  gradients,
  shards,
  pipeline,
  pipeline_ends,
  experts,
  expert_copies
};

/// One group's world ranks: `size` of them, `stride` apart.
struct RankGroup {
  int first = 0;
  int stride = 1;
  int size = 1;

  int member(int index) const { return first + index * stride; }
  int index_of(int rank) const { return (rank - first) / stride; }
};

/// The group for that purpose which holds the world rank `rank`.
RankGroup group_of(const MeshShape& shape, Group purpose, int rank = 0);

/// This rank's groups. Default-constructed, it is the mesh of a one-rank run.
struct Mesh {
  using Member = std::shared_ptr<Communicator>;

  MeshShape shape;
  Member world = make_lone_communicator();
  Member tp = make_lone_communicator();
  Member batch = make_lone_communicator();      ///< Ranks that read different samples.
  Member gradients = make_lone_communicator();  ///< Ranks that sum a weight's gradient.
  Member shards = make_lone_communicator();     ///< Ranks that divide its optimizer state.
  Member pp = make_lone_communicator();
  /// The first and last stage of this rank's pipeline, which share tied embeddings. It is a lone
  /// group on the stages between them.
  Member pipeline_ends = make_lone_communicator();
  Member experts = make_lone_communicator();  ///< Ranks that together hold each expert once.
  /// Ranks that sum the gradient of the same experts, and divide their optimizer state.
  Member expert_copies = make_lone_communicator();

  Communicator& operator[](Group purpose) const;
};

/// A group's ranks differ only along a run of neighbouring axes.
struct GroupSpec {
  Group purpose;
  Mesh::Member Mesh::* member;
  const char* name;  ///< For errors. Groups of one name have the same ranks, and one Communicator.
  Axis first_axis;
  Axis last_axis;
};

/// In the order of Group.
inline constexpr auto kGroups = std::to_array<GroupSpec>({
    {Group::world, &Mesh::world, "world", Axis::tensor, Axis::pipeline},
    {Group::tensor, &Mesh::tp, "tensor-parallel", Axis::tensor, Axis::tensor},
    {Group::batch, &Mesh::batch, "data-parallel", Axis::data, Axis::data},
    {Group::gradients, &Mesh::gradients, "data-parallel", Axis::data, Axis::data},
    {Group::shards, &Mesh::shards, "data-parallel", Axis::data, Axis::data},
    {Group::pipeline, &Mesh::pp, "pipeline", Axis::pipeline, Axis::pipeline},
    {Group::pipeline_ends, &Mesh::pipeline_ends, "embedding", Axis::pipeline, Axis::pipeline},
    {Group::experts, &Mesh::experts, "expert-parallel", Axis::experts, Axis::experts},
    {Group::expert_copies, &Mesh::expert_copies, "expert data-parallel", Axis::expert_data,
     Axis::expert_data},
});

/// The mesh of the world rank `rank`. It calls `connect` once for each name whose group has several
/// ranks, in the same order on every rank.
Mesh make_mesh(const MeshShape& shape, int rank,
               const std::function<Mesh::Member(const GroupSpec&, const RankGroup&)>& connect);

}  // namespace bevatron
