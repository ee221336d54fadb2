#pragma once

#include <string>

#include "nn/experts/dispatch.h"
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
  /// From tokens to sorted rows, through the first matrix.
  Var enter(const Pass& pass, const Var& x, const SortedRows& rows) const;
  /// From sorted rows, through a stack of matrices, to each token's sum.
  Var leave(const Pass& pass, const Var& h, Param& stack, const SortedRows& rows) const;
  /// `x` times each expert's matrix, or that transposed. With `ids`, x has a row for each token.
  Tensor product(const Tensor& x, const Tensor& ids, const Param& stack, bool transposed,
                 const SortedRows& rows, const Tensor& bias = {}) const;
  void add_gradient(Param& stack, GroupedMatmul op) const;

  const LayerContext& context_;
  MlpConfig config_;
  IndexRange held_;
  Param& up_;
  Param* up_bias_;
  Param& down_;
  Param* down_bias_;
};

}  // namespace bevatron
