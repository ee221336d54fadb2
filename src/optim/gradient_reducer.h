#pragma once

#include <deque>
#include <vector>

#include "comm/mesh.h"
#include "optim/optimizer_config.h"
#include "params/param_store.h"

namespace bevatron {

/// Turns the gradients of one rank's microbatches into those of the global batch. A bucket starts
/// its data-parallel sum as soon as the backward pass has completed it, and overlaps the rest.
class GradientReducer {
 public:
  GradientReducer(ParamStore& params, Backend& backend, Mesh& mesh, OptimizerSharding sharding);

  /// The backward pass of a microbatch has completed the parameters [first, end).
  void on_gradients(size_t first, size_t end, bool last_microbatch);
  /// Waits for the buckets, then sums the gradients that ranks of other axes also hold a part of.
  void finish();

  /// After finish(): the gradients of the elements of a bucket that this rank updates.
  const Tensor& gradients(size_t bucket) const { return reduced_[bucket]; }
  /// The first of those elements, and their count.
  std::pair<int64_t, int64_t> updated_range(const Bucket& bucket) const;

 private:
  struct InFlight {
    size_t bucket;
    Tensor grads;
    Pending pending;
  };

  void start(size_t bucket);
  void complete_oldest();
  void sum_partial_gradients();

  std::deque<Bucket>& buckets_;
  Backend& backend_;
  Mesh& mesh_;
  OptimizerSharding sharding_;
  std::vector<Tensor> reduced_;
  std::vector<bool> has_reduced_;  ///< In this step.
  std::deque<InFlight> in_flight_;
};

}  // namespace bevatron
