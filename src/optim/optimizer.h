#pragma once

#include <functional>
#include <span>
#include <vector>

#include "optim/gradient_reducer.h"
#include "optim/lr_schedule.h"
#include "optim/whole_matrices.h"

namespace bevatron {

/// The values that an optimizer has for each weight. Its rule's states follow these.
enum class StateKind { master, gradient, first_of_rule };

inline StateKind rule_state(size_t index) {
  return static_cast<StateKind>(static_cast<size_t>(StateKind::first_of_rule) + index);
}

/// Applies an UpdateRule to master weights. Each rank updates all of its weights, or its shard.
class Optimizer {
 public:
  using PieceVisitor = std::function<void(std::vector<TensorPiece>)>;

  /// Allocates the state, as zeros. The master weights are up to the caller.
  Optimizer(const OptimizerConfig& config, ParamStore& params, Backend& backend, Mesh& mesh);

  /// The device's memory that weights, gradients and state take together between steps.
  int64_t state_bytes() const;

  const UpdateRule& rule() const { return *config_.rule; }
  GradientReducer& reducer() { return reducer_; }

  /// Gives the master weights their initial values, and publishes them.
  void initialize(uint64_t seed);
  /// Only the first of the two, which involves no other rank.
  void initialize_masters(uint64_t seed);
  /// Makes the model's weights follow the master weights, on every rank. Other ranks' shards arrive
  /// as the next forward pass needs them.
  void publish_weights();

  /// Updates and publishes the weights from the reduced gradients; `grad_scale` times those are
  /// the true gradients. The device clips them, or skips the update, by `guard` (see StepGuard).
  void step(const StepRates& rates, double grad_scale, const Tensor& guard);
  /// Whether the last step changed the weights, given the values of its guard. One that did not
  /// is no longer counted.
  bool settle_step(std::span<const double> guard, double grad_scale);
  int64_t steps() const { return steps_; }
  void set_steps(int64_t steps) { steps_ = steps; }

  // Pieces are fp32. Values that are stored otherwise come as copies: the first two of these make
  // a few at a time, and the others all at once.

  bool in_place(StateKind kind) const;
  /// Lets `edit` change everything that this rank updates, for loading.
  void edit_held(StateKind kind, const PieceVisitor& edit);
  /// This rank's share: over all ranks, each element of the model is in exactly one.
  void read_share(StateKind kind, const PieceVisitor& read) const;
  std::vector<TensorPiece> held_pieces(StateKind kind) const { return pieces(held_, kind); }
  std::vector<TensorPiece> share_pieces(StateKind kind) const { return pieces(share_, kind); }
  /// These two add the share's part to an fp64 [1] total.
  void add_squares(StateKind kind, const Tensor& total) const;
  void add_zeros(StateKind kind, const Tensor& total) const;

 private:
  /// Over the range of a bucket that this rank updates.
  struct BucketState {
    Bucket* bucket;
    IndexRange range;
    std::vector<StoredValues> values;  ///< By StateKind.
  };

  struct Slice {
    size_t state;
    ParamRun run;
    int64_t held = 0;    ///< The number of the held slice that it lies in.
    int64_t tensor = 0;  ///< That of its logical tensor, on which all ranks of the stage agree.
    /// The rule's states leave out the elements that lack them: so many before this slice.
    int64_t left_out = 0;
    ElementRuns undecayed;  ///< Only of those that are joined.
  };

  bool is_whole_matrix(const Param& param) const { return rule().matrices && has_matrices(param); }
  /// How many of the bucket's updated elements before `end` the states of that sort leave out.
  int64_t left_out(const Bucket& bucket, int64_t end, bool whole_matrix) const;
  BucketState make_state(size_t index, bool offloaded);
  /// Fills held_ and share_. A chunk is small, and lies within one logical tensor.
  void cut_slices(bool in_chunks);
  /// Neighbours with no padding between them as one slice, under the first one's parameter.
  /// `for_updates`, they must also be such that one call of the rule can move them all.
  std::vector<Slice> joined(const std::vector<Slice>& slices, bool for_updates) const;

  const std::vector<Slice>& share_for_ops(StateKind kind) const {
    return in_place(kind) ? share_spans_ : share_;
  }
  const StoredValues& stored(const Slice& slice, StateKind kind) const;
  bool has(const Slice& slice, StateKind kind) const;
  IndexRange range_of(const Slice& slice, StateKind kind) const;
  Tensor largest_of(const Slice& slice, StateKind kind) const;
  Tensor open(const Slice& slice, StateKind kind) const;
  /// Stores values of a held slice outside of a step, under a scale that is the slice's own.
  void overwrite(const Slice& slice, StateKind kind, const Tensor& values);
  static std::vector<TensorPiece> pieces_of(const Slice& slice, const Tensor& values);
  std::vector<TensorPiece> pieces(const std::vector<Slice>& slices, StateKind kind) const;

  /// A slice's values after the update, by StateKind; those that it leaves alone are absent. A
  /// trial changes nothing that is kept.
  std::vector<Tensor> updated(const Slice& slice, Update update, const StepRates& rates,
                              bool trial) const;
  /// Leaves the directions of the whole matrices in place of their gradients.
  void aim_matrices(Update update) const;
  /// By StateKind, where it is scaled: each logical tensor's largest magnitude after the update.
  std::vector<Tensor> measure(const Update& update, const StepRates& rates) const;
  Pending share_weights(const BucketState& state);

  OptimizerConfig config_;
  ParamStore& params_;
  Backend& backend_;
  Mesh& mesh_;
  GradientReducer reducer_;
  std::optional<WholeMatrices> matrices_;
  std::vector<BucketState> states_;
  std::vector<Slice> held_;
  std::vector<Slice> share_;
  /// The same two joined, for ops on values that are in place: a GPU runs few large ops faster
  /// than many small. Where any are not, held_spans_ is held_.
  std::vector<Slice> held_spans_;
  std::vector<Slice> share_spans_;
  /// By StateKind, where it is scaled: the magnitude that sets each held slice's scale.
  std::vector<Tensor> largest_;
  int64_t tensor_count_ = 0;
  int64_t steps_ = 0;
};

}  // namespace bevatron
