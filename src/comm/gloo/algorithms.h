#pragma once

#include <span>
#include <vector>

#include "base/random.h"
#include "comm/communicator.h"
#include "comm/gloo/transport.h"

namespace bevatron {

/// The collectives of one group, to be run one at a time.
///
/// Blocks travel straight to the rank that needs them. That moves no more bytes than a ring, takes
/// one hop instead of size - 1, and lets a block's owner add all its terms at once: in rank order,
/// in fp32, with one rounding. Gloo's own rings do none of this.
class Algorithms {
 public:
  /// One collective. Its last transfers may still be in flight when an algorithm returns.
  struct Call {
    Transfers& transfers;
    RandomKey tag;  ///< The same on every rank.
    std::span<std::byte> bytes;
    DType dtype;
  };

  /// `members` are ranks of the world, and `rank` is this one's place among them.
  Algorithms(std::vector<int> members, int rank) : members_(std::move(members)), rank_(rank) {}

  void all_reduce(const Call& call, Reduction reduction);
  void reduce_scatter(const Call& call);
  void all_gather(const Call& call);
  void broadcast(const Call& call, int root);

 private:
  enum class AfterReducing { keep, share };

  int size() const { return static_cast<int>(members_.size()); }
  /// The other ranks, starting from the next, so that not everyone turns to rank 0 first.
  template <class Action>
  void for_each_peer(const Action& action) const {
    for (int step = 1; step < size(); ++step) action((rank_ + step) % size());
  }
  /// The part of the call's bytes that `owner` is in charge of. The last ones may be short or
  /// empty.
  std::span<std::byte> block(const Call& call, int owner) const;

  void reduce_everywhere(const Call& call, Reduction reduction);
  void reduce_blocks(const Call& call, Reduction reduction, AfterReducing after);
  /// Replaces `own` by its reduction with the peers' terms, which lie `stride` apart in `inbox`.
  void reduce_with(std::span<std::byte> own, const std::byte* inbox, size_t stride, DType dtype,
                   Reduction reduction) const;
  std::byte* scratch(size_t bytes);

  std::vector<int> members_;
  int rank_;
  std::vector<std::byte> scratch_;
};

}  // namespace bevatron
