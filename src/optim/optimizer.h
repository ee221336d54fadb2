#pragma once

#include <array>
#include <span>
#include <vector>

#include "optim/gradient_reducer.h"

namespace bevatron {

/// The fp32 values that an optimizer has for each weight. Its rule's states follow these.
enum class StateKind { master, gradient, first_of_rule };

inline StateKind rule_state(size_t index) {
  return static_cast<StateKind>(static_cast<size_t>(StateKind::first_of_rule) + index);
}

/// Applies an UpdateRule to fp32 master weights. Each rank updates all of its weights, or its
/// shard.
class Optimizer {
 public:
  /// Allocates the state, as zeros. The master weights are up to the caller.
  Optimizer(const OptimizerConfig& config, ParamStore& params, Backend& backend, Mesh& mesh);

  /// The memory that weights, gradients and state take together.
  static int64_t state_bytes(const OptimizerConfig& config, const ParamStore& params);

  const UpdateRule& rule() const { return *config_.rule; }
  GradientReducer& reducer() { return reducer_; }

  /// Gives the master weights their initial values, and publishes them.
  void initialize(uint64_t seed);
  /// Makes the model's weights follow the master weights, on every rank.
  void publish_weights();

  /// Updates and publishes the weights from the reduced gradients; `grad_scale` times those are
  /// the true gradients. The device clips them, or skips the update, by `guard` (see StepGuard).
  void step(double lr, double weight_decay, double grad_scale, const Tensor& guard);
  /// Whether the last step changed the weights, given the values of its guard. One that did not
  /// is no longer counted.
  bool settle_step(std::span<const double> guard, double grad_scale);
  int64_t steps() const { return steps_; }
  void set_steps(int64_t steps) { steps_ = steps; }

  /// Everything that this rank updates, for loading.
  std::vector<TensorPiece> held_pieces(StateKind kind) const { return pieces(held_, kind); }
  /// This rank's share: over all ranks, each element of the model is in exactly one.
  std::vector<TensorPiece> share_pieces(StateKind kind) const { return pieces(share_, kind); }
  /// These two add the share's part to an fp64 [1] total.
  void add_squares(StateKind kind, const Tensor& total) const;
  void add_zeros(StateKind kind, const Tensor& total) const;

 private:
  /// Flat tensors over the range of a bucket that this rank updates.
  struct BucketState {
    const Bucket* bucket;
    int64_t first;
    Tensor narrow;               ///< The model's weights, where they are not the master weights.
    std::vector<Tensor> values;  ///< By StateKind.
  };

  struct Slice {
    size_t state;
    ParamRun run;
  };

  /// Neighbours with no padding between them as one slice, under the first one's parameter.
  static std::vector<Slice> joined(const std::vector<Slice>& slices, bool by_decay);
  Tensor values_of(const Slice& slice, StateKind kind) const;
  std::vector<TensorPiece> pieces_of(const Slice& slice, StateKind kind) const;
  std::vector<TensorPiece> pieces(const std::vector<Slice>& slices, StateKind kind) const;
  Pending share_weights(const BucketState& state);

  OptimizerConfig config_;
  Backend& backend_;
  Mesh& mesh_;
  GradientReducer reducer_;
  std::vector<BucketState> states_;
  std::vector<Slice> held_;
  std::vector<Slice> share_;
  /// The same two joined, for ops, of which a GPU runs few large ones faster than many small.
  std::vector<Slice> held_spans_;
  std::vector<Slice> share_spans_;
  int64_t steps_ = 0;
};

}  // namespace bevatron
