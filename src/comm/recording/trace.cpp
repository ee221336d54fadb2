#include "comm/recording/trace.h"

namespace bevatron {

RankGroup group_of(const MeshShape& shape, Axis axis, int rank) {
  const auto along = [rank](int stride, int size) {
    return RankGroup{rank - rank / stride % size * stride, stride, size};
  };
  const RankGroup pipeline = along(shape.tp * shape.dp, shape.pp);
  switch (axis) {
    case Axis::tp: return along(1, shape.tp);
    case Axis::dp: return along(shape.tp, shape.dp);
    case Axis::pp: return pipeline;
    case Axis::world: return along(1, shape.world_size());
    case Axis::pipeline_ends: break;
  }
  const int last = pipeline.member(shape.pp - 1);
  const bool is_end = shape.pp > 1 && (rank == pipeline.first || rank == last);
  return is_end ? RankGroup{pipeline.first, last - pipeline.first, 2} : RankGroup{rank};
}

double Transfer::bytes_sent(int group_size) const {
  const double bytes = static_cast<double>(count) * static_cast<double>(size_of(dtype));
  const double others = bytes * (group_size - 1) / group_size;
  switch (kind) {
    case TransferKind::sum:
    case TransferKind::max: return 2 * others;
    case TransferKind::all_gather:
    case TransferKind::reduce_scatter: return others;
    case TransferKind::receive: return 0;
    default: return bytes;
  }
}

std::string Transfer::description() const {
  constexpr std::string_view kNames[] = {"a sum",       "a maximum", "a gather", "a scattered sum",
                                         "a broadcast", "a send",    "a receive"};
  return fmt::format("{} of {} {} values for {}", kNames[static_cast<int>(kind)], count,
                     name_of(dtype), what);
}

}  // namespace bevatron
