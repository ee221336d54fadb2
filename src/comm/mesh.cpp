#include "comm/mesh.h"

#include <map>

namespace bevatron {
namespace {

/// The ranks that differ from rank 0 only along the axis.
RankGroup along(const MeshShape& shape, Axis axis) {
  const int stage = shape.tp * shape.dp;
  switch (axis) {
    case Axis::tensor: return {0, 1, shape.tp};
    case Axis::data: return {0, shape.tp, shape.dp};
    case Axis::pipeline: return {0, stage, shape.pp};
    default: break;
  }
  if (!shape.experts) return {};
  const int grid = shape.experts->size();
  return axis == Axis::experts ? RankGroup{0, 1, grid} : RankGroup{0, grid, stage / grid};
}

}  // namespace

RankGroup group_of(const MeshShape& shape, Group purpose, int rank) {
  const GroupSpec& spec = kGroups.at(static_cast<size_t>(purpose));
  const RankGroup outermost = along(shape, spec.last_axis);
  const int stride = along(shape, spec.first_axis).stride;
  const int size = outermost.stride * outermost.size / stride;
  const RankGroup all{rank - rank / stride % size * stride, stride, size};
  if (purpose != Group::pipeline_ends) return all;
  const int last = all.member(size - 1);
  const bool is_end = size > 1 && (rank == all.first || rank == last);
  return is_end ? RankGroup{all.first, last - all.first, 2} : RankGroup{rank};
}

Communicator& Mesh::operator[](Group purpose) const {
  return *(this->*kGroups.at(static_cast<size_t>(purpose)).member);
}

Mesh make_mesh(const MeshShape& shape, int rank,
               const std::function<Mesh::Member(const GroupSpec&, const RankGroup&)>& connect) {
  Mesh mesh{shape};
  std::map<std::string_view, Mesh::Member> by_name;
  for (const GroupSpec& spec : kGroups) {
    const RankGroup ranks = group_of(shape, spec.purpose, rank);
    if (ranks.size == 1) continue;
    Mesh::Member& shared = by_name[spec.name];
    if (!shared) shared = connect(spec, ranks);
    mesh.*spec.member = shared;
  }
  return mesh;
}

}  // namespace bevatron
