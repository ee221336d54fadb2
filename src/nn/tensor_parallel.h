#pragma once

#include <functional>

#include "backend/backend.h"
#include "comm/communicator.h"

namespace bevatron {

/// A tensor that a collective is still working on.
class Arriving {
 public:
  explicit Arriving(Tensor result, Pending pending = {})
      : result_(std::move(result)), pending_(std::move(pending)) {}

  Tensor wait() {
    pending_.wait();
    return std::move(result_);
  }

 private:
  Tensor result_;
  Pending pending_;
};

/// The collectives at the borders of a tensor-parallel region. Inside, a rank holds all tokens and
/// a share of the channels. Outside it holds all channels, of every token or, under sequence
/// parallelism, of its own block of them.
class TensorParallel {
 public:
  TensorParallel(Backend& backend, Communicator& group, bool sequence_parallel,
                 bool overlap = false)
      : backend_(backend),
        group_(group),
        sequence_parallel_(sequence_parallel && group.size() > 1),
        overlaps_(overlap && group.size() > 1) {}

  Communicator& group() const { return group_; }
  int rank() const { return group_.rank(); }
  int size() const { return group_.size(); }
  bool sequence_parallel() const { return sequence_parallel_; }
  /// Whether forward products run in pieces, each while the next one's input or the last one's
  /// output travels.
  bool overlaps() const { return overlaps_; }

  /// On, a token's sum does not depend on the tokens around it, but more travels.
  void sum_in_rank_order(bool on) { in_rank_order_ = on; }

  /// The rows of a per-token tensor that this rank holds outside a region.
  Tensor own_tokens(const Tensor& all) const { return sequence_parallel_ ? own_block(all) : all; }
  /// Into a region: every token.
  Arriving gather_tokens(const Tensor& own) const {
    return sequence_parallel_ ? gather_blocks(own) : Arriving(own);
  }
  /// Out of a region: sums the ranks' partial results in place, and gives own_tokens() of them.
  Arriving sum_partials(const Tensor& partial) const;

  /// This rank's one of size() equal blocks of rows, and the inverse.
  Tensor own_block(const Tensor& whole) const;
  Arriving gather_blocks(const Tensor& own) const;
  /// Calls use(r, block) with each rank's block as it arrives, this rank's first.
  void for_each_block(const Tensor& own, const std::function<void(int, const Tensor&)>& use) const;

 private:
  Backend& backend_;
  Communicator& group_;
  bool sequence_parallel_;
  bool overlaps_;
  bool in_rank_order_ = false;
};

}  // namespace bevatron
