#include "comm/mesh.h"

#include <map>

namespace bevatron {
namespace {

int ranks_before(const MeshShape& shape, size_t axis) {
  int ranks = 1;
  for (const auto size : std::span(kAxisSizes).first(axis)) ranks *= shape.*size;
  return ranks;
}

}  // namespace

int MeshShape::world_size() const { return ranks_before(*this, kAxisSizes.size()); }

RankGroup group_of(const MeshShape& shape, Group purpose, int rank) {
  const GroupSpec& spec = kGroups.at(static_cast<size_t>(purpose));
  const int stride = ranks_before(shape, static_cast<size_t>(spec.first_axis));
  const int size = ranks_before(shape, static_cast<size_t>(spec.last_axis) + 1) / stride;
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
