#pragma once

#include <memory>
#include <utility>

#include "comm/communicator.h"

namespace bevatron {

/// Ranks per axis. As in Megatron, the tensor index varies fastest, then data, then pipeline.
struct MeshShape {
  int tp = 1;
  int pp = 1;
  int dp = 1;

  int world_size() const { return tp * pp * dp; }
};

/// This rank's groups. Default-constructed, it is the mesh of a one-rank run.
struct Mesh {
  std::unique_ptr<Communicator> world = make_lone_communicator();
  std::unique_ptr<Communicator> tp = make_lone_communicator();
  std::unique_ptr<Communicator> pp = make_lone_communicator();
  std::unique_ptr<Communicator> dp = make_lone_communicator();
  /// The first and last stage of this rank's pipeline, which share tied embeddings. It is a lone
  /// group on the stages between them.
  std::unique_ptr<Communicator> pipeline_ends = make_lone_communicator();

  MeshShape shape() const { return {tp->size(), pp->size(), dp->size()}; }
};

/// Each group of a mesh, and its name in errors.
inline constexpr std::pair<std::unique_ptr<Communicator> Mesh::*, const char*> kMeshGroups[] = {
    {&Mesh::world, "world"},
    {&Mesh::tp, "tensor-parallel"},
    {&Mesh::dp, "data-parallel"},
    {&Mesh::pp, "pipeline"},
    {&Mesh::pipeline_ends, "embedding"}};

}  // namespace bevatron
