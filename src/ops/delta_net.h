#pragma once

#include "ops/op.h"

// The two ops by which a gated DeltaNet layer looks back along a segment.

namespace bevatron {

/// out[t, c] = silu(the sum over w of weight[c, w] x[t - (width - 1) + w, c]), where x is zero
/// before the start of t's segment.
struct CausalConv {
  Tensor x;
  Tensor weight;   ///< [channels, width], contiguous.
  Tensor offsets;  ///< int32 [segments + 1], from 0 to the number of tokens.
  Tensor out;

  auto operands() { return std::tie(x, weight, offsets, out); }
  OpCost cost() const { return pass_over("convolution", x, out); }
  void reference() const;
  static Check check();
};

struct CausalConvBackward {
  Tensor x;
  Tensor weight;
  Tensor offsets;
  Tensor out_grad;
  Tensor x_grad;
  GradientSink weight_grad;

  auto operands() { return std::tie(x, weight, offsets, out_grad, x_grad, weight_grad); }
  OpCost cost() const { return pass_over("convolution, backward", x, out_grad, x_grad); }
  void reference() const;
};

/// What the delta rule reads of each token, or the gradients of that.
struct DeltaInputs {
  Tensor query;  ///< [tokens, key_heads * key_size]
  Tensor key;
  Tensor value;  ///< [tokens, heads * value_size]; neighbouring heads share a query and key.
  Tensor beta;   ///< [tokens, heads]
  Tensor alpha;  ///< [tokens, heads]

  auto operands() { return std::tie(query, key, value, beta, alpha); }
};

/// The gated delta rule. Each head has a state S [key_size, value_size], which is zero at the start
/// of a segment. With q and k scaled to length 1, each token does
///
///     S *= exp(-exp(log_rate) softplus(alpha + alpha_bias))
///     S += k sigmoid(beta) (v - S^T k)^T
///     out = S^T q / sqrt(key_size)
struct DeltaRule {
  /// Added to the squared length of a query or key.
  static constexpr double kLengthEpsilon = 1e-6;
  static constexpr int64_t kLargestKey = 512;
  /// The backward pass computes states again, a span of so many of a segment's tokens at a time.
  static constexpr int64_t kSpan = 256;

  DeltaInputs in;
  Tensor log_rate;    ///< [heads]
  Tensor alpha_bias;  ///< [heads]
  Tensor offsets;     ///< int32 [segments + 1], from 0 to the number of tokens.
  int64_t key_size = 0;
  Tensor out;
  /// Optional, fp32 of marks_shape(): the state before each span but a segment's first, for the
  /// backward pass. Rows that no span needs are left as they are.
  Tensor marks;
  /// Optional, fp32 [segments * heads * key_size, value_size]: the states that the segments start
  /// from in place of zero, which their last ones replace. There is no backward pass with it,
  /// and the result does not depend on how a text is cut into calls.
  Tensor states;

  int64_t segments() const { return offsets.rows() - 1; }
  int64_t heads() const { return in.beta.cols(); }
  int64_t key_heads() const { return in.key.cols() / key_size; }
  int64_t value_size() const { return in.value.cols() / heads(); }
  Shape marks_shape() const { return {in.key.rows() / kSpan * heads() * key_size, value_size()}; }
  /// Where a head's state before the span that starts at `token` lies among the marks.
  static constexpr int64_t mark_index(int64_t token, int64_t head, int64_t heads) {
    return (token / kSpan - 1) * heads + head;
  }

  auto operands() { return std::tie(in, log_rate, alpha_bias, offsets, out, marks, states); }
  OpCost cost() const;
  void reference() const;
  static Check check();
};

struct DeltaRuleBackward {
  DeltaRule forward;  ///< With its marks; its `out` is not read.
  Tensor out_grad;
  DeltaInputs grads;
  GradientSink log_rate_grad;
  GradientSink alpha_bias_grad;

  auto operands() { return std::tie(forward, out_grad, grads, log_rate_grad, alpha_bias_grad); }
  auto indices() { return std::tie(forward.offsets); }
  OpCost cost() const;
  void reference() const;
};

}  // namespace bevatron
