#pragma once

#include <string>

#include "nn/experts/rounding.h"
#include "nn/mlp.h"

namespace bevatron {

/// This rank's experts: MLPs of one shape, whose matrices are stacked for grouped products.
class Experts {
 public:
  /// Of `count` in all, expert e is named `prefix`e.
  Experts(const LayerContext& context, const std::string& prefix, int64_t count,
          const MlpConfig& config);

  /// Each token's sum of its experts' outputs, times the fp32 `weights` [tokens, chosen].
  Var operator()(const Pass& pass, const Var& x, const Var& weights, const SortedRows& rows) const;

 private:
  /// The low-rank pairs on one stack, stacked as it is. Both are null if it has none.
  struct Pairs {
    Param* a = nullptr;
    Param* b = nullptr;
    float scale = 1;
  };
  using Operands = ExpertRows;

  Pairs declare_pairs(const std::string& prefix, const std::vector<Segment>& outputs,
                      const Param& stack) const;
  /// Adds the pairs' term to `out`, and returns what their backward pass needs; absent without any.
  Tensor add_pairs(const Pairs& pairs, const Operands& x, const Tensor& out,
                   const SortedRows& rows) const;
  /// Adds to their gradients, and to the optional `x_grad` of sorted rows.
  void pairs_backward(const Pairs& pairs, const Tensor& low, const Operands& x,
                      const Operands& grad, const Tensor& x_grad, const SortedRows& rows) const;
  /// The sum of sorted rows over the ranks that share these experts. Collective.
  Tensor sum_over_sharers(const Tensor& partial) const;

  /// From tokens to sorted rows, through the first matrix.
  Var enter(const Pass& pass, const Var& x, const SortedRows& rows) const;
  /// From sorted rows, through a stack of matrices, to each token's sum.
  Var leave(const Pass& pass, const Var& h, Param& stack, const Pairs& pairs,
            const SortedRows& rows) const;
  /// `x` times each expert's matrix, or that transposed. With `ids`, x has a row for each token.
  Tensor product(const Tensor& x, const Tensor& ids, const Param& stack, bool transposed,
                 const SortedRows& rows, const Tensor& bias = {}) const;
  void add_gradient(Param& stack, GroupedMatmul op) const;
  void add_weight_gradient(Param& stack, const Operands& grad, const Operands& x,
                           const SortedRows& rows) const;
  /// Biases and adapters are never in 8 bits.
  ExpertRounding rounding_for(const Param& stack) const {
    const bool casts = Fp8Scaling::casts(fp8_) && (&stack == &up_ || &stack == &down_);
    return {context_.backend, casts ? fp8_ : nullptr};
  }

  const LayerContext& context_;
  MlpConfig config_;
  const Fp8Scaling* fp8_;  ///< Null unless the products take 8-bit operands.
  IndexRange held_;
  Param& up_;
  Param* up_bias_;
  Param& down_;
  Param* down_bias_;
  Pairs up_pairs_;
  Pairs down_pairs_;
};

}  // namespace bevatron
