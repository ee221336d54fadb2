#pragma once

#include <functional>
#include <span>

#include "nn/context.h"

namespace bevatron {

struct LossTarget {
  Tensor labels;             ///< int32 [scored tokens]
  Tensor mask;               ///< fp32 [scored tokens]
  Tensor total;              ///< fp64 [1]: the sum of mask * loss is added here, on every rank.
  float gradient_scale = 1;  ///< The gradient is that of this multiple of the sum.
  /// These two are absent where all tokens are scored.
  Tensor scored;  ///< int32 [scored tokens]: which they are.
  Tensor places;  ///< int32 [tokens]: the inverse, with -1 for the others.
};

/// Uploads labels and mask. If many tokens are masked, only the rest will be scored.
LossTarget make_loss_target(Backend& backend, std::span<const int32_t> labels,
                            std::span<const float> mask, const Tensor& total, float gradient_scale);

class OutputLayer;

/// A teacher at the end of a microbatch. Its vocabulary is split as the student's is.
struct Lesson {
  const OutputLayer* output = nullptr;
  Tensor states;  ///< What `output` reads.
};

struct DistillationRule {
  double temperature = 1;  ///< It divides both models' logits, for the divergence alone.
  double beta = 0;         ///< As in Divergence.
  double label_share = 0;  ///< The cross entropy's part of the loss. The rest is the divergence's.
};

/// The product with the vocabulary, which is split over the ranks, and its cross entropy.
class OutputLayer {
 public:
  static constexpr int64_t kChunkLogits = int64_t{1} << 25;

  OutputLayer(const LayerContext& context, Param& weight, const LogitOptions& options = {},
              int64_t chunk_logits = kChunkLogits)
      : context_(context), weight_(weight), options_(options), chunk_logits_(chunk_logits) {}

  /// The same layer, but its losses give the weight no gradient.
  OutputLayer detached() const {
    OutputLayer copy = *this;
    copy.trains_weight_ = false;
    return copy;
  }

  /// This rank's columns of the logits.
  Tensor logits(const Tensor& x, DType dtype) const;
  /// All of them, in fp32, on every rank.
  Tensor all_logits(const Tensor& x, int64_t vocab_size) const;

  /// Works through the tokens in chunks, so the full logits never exist. For the same reason it
  /// needs no node: on a recording tape it computes the gradients of x and the weight at once.
  void add_loss(const Pass& pass, const Var& x, const LossTarget& target) const;

  /// Consecutive runs of the scored tokens.
  struct Runs {
    int64_t first = 0;
    int64_t count = 0;
    int64_t first_token = 0;
    int64_t tokens = 0;
  };
  /// Gives the fp32 mask of those runs' tokens, if the tape records. `losses` are the fp64 cross
  /// entropies of all scored tokens, known up to the end of the runs.
  using Weigh = std::function<Tensor(const Runs& runs, const Tensor& losses)>;
  /// As add_loss, where the mask of a run of tokens depends on their losses, and the target has
  /// neither mask nor total. Logits are computed twice only for a run that one chunk cannot hold.
  void add_weighed_loss(const Pass& pass, const Var& x, const LossTarget& target,
                        std::span<const int64_t> run_ends, const Weigh& weigh) const;
  /// As add_loss, and also adds the masked sum of the divergences to the fp64 [1] `divergence`.
  /// The gradient is that of the rule's mix of the two.
  void add_divergence(const Pass& pass, const Var& x, const Lesson& lesson,
                      const DistillationRule& rule, const LossTarget& target,
                      const Tensor& divergence) const;

 private:
  /// The logits before the options adjust them.
  Tensor products(const Tensor& x, DType dtype) const;
  LogitShard shard_of(const Tensor& input, const Tensor& labels) const;
  /// Those of every rank's shard in turn.
  Tensor statistics(const LogitShard& shard) const;
  /// Whether one chunk holds so many tokens, and how many each takes if they are cut.
  bool fits_chunk(int64_t tokens) const { return chunk_tokens(tokens) == tokens; }
  int64_t chunk_tokens(int64_t tokens) const;
  Tensor scored_rows(const Tensor& x, const LossTarget& target) const;
  /// From a chunk's logits, it adds to the weight's gradient and writes that of the input.
  void pass_back(const Tensor& logit_grad, const Tensor& input, const Tensor& input_grad) const;
  /// `input_grad` is of the scored rows, or absent.
  void add_gradient(const Var& x, const Tensor& input_grad, const LossTarget& target) const;

  const LayerContext& context_;
  Param& weight_;
  LogitOptions options_;
  int64_t chunk_logits_;
  bool trains_weight_ = true;
};

}  // namespace bevatron
