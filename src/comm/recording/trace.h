#pragma once

#include <string>
#include <vector>

#include "comm/mesh.h"

namespace bevatron {

/// The groups of a Mesh.
enum class Axis { tp, pp, dp, pipeline_ends, world };
inline constexpr int kAxisCount = 5;

/// One group's world ranks: `size` of them, `stride` apart.
struct RankGroup {
  int first = 0;
  int stride = 1;
  int size = 1;

  int member(int index) const { return first + index * stride; }
  int index_of(int rank) const { return (rank - first) / stride; }
};

/// The group along `axis` that holds the world rank `rank`.
RankGroup group_of(const MeshShape& shape, Axis axis, int rank);

enum class TransferKind { sum, max, all_gather, reduce_scatter, broadcast, send, receive };

/// One call of a Communicator.
struct Transfer {
  Axis axis = Axis::world;
  TransferKind kind = TransferKind::sum;
  DType dtype = DType::f32;
  int64_t count = 0;
  int peer = 0;  ///< In the group: a broadcast's root, or the other end of a message.
  Channel channel = Channel::forward;
  std::string_view what;

  bool is_message() const { return kind == TransferKind::send || kind == TransferKind::receive; }
  /// What one of `group_size` ranks sends for it, if collectives go round a ring.
  double bytes_sent(int group_size) const;
  std::string description() const;
};

/// A point in one rank's program.
struct Moment {
  enum class Kind { issue, wait, mark };

  Kind kind = Kind::mark;
  size_t transfer = 0;
  double busy_seconds = 0;  ///< How long the rank has computed by then.
};

/// All that one rank asked of its mesh, in order.
struct Trace {
  int rank = 0;
  std::vector<Transfer> transfers;
  std::vector<Moment> moments;
};

}  // namespace bevatron
