#pragma once

#include <string>
#include <vector>

#include "nn/adapter.h"
#include "nn/context.h"

// The two linear layers of a tensor-parallel region. Their collectives are part of their backward
// nodes, so that they overlap the products and no gathered input is kept.

namespace bevatron {

struct LinearSpec {
  std::string prefix;            ///< "layers.3.mlp."
  std::vector<Segment> outputs;  ///< Named within the prefix: {"gate", 1408}, {"up", 1408}.
  int64_t inputs = 0;
  bool bias = false;
  double init_std = 0;
  int64_t unit = 0;  ///< As in ParamSpec.
  double bias_init_std = 0;
  ParamRole role = ParamRole::matrix;
};

/// One rank's weight matrix and the three products that involve it.
class Projection {
 public:
  /// An `exact` one is never held in four bits, nor cast to eight.
  Projection(const LayerContext& context, const LinearSpec& spec, Split split, bool exact = false);

  /// What the products below take as `fp8`, for an input of which this rank holds `own`.
  Fp8Pass scales_for(const Pass& pass, const Tensor& own) const;

  /// x W^T + bias + addend; the last two are optional. It has the type of x unless it is `wide`.
  Tensor forward(const Tensor& x, const Fp8Pass& fp8, const Tensor& bias, const Tensor& addend = {},
                 bool wide = false) const;

  /// The same product in pieces: some of its tokens or of its outputs, into `out`.
  Operand input_operand(const Tensor& x, const Fp8Pass& fp8) const;
  Operand weight_operand(const Fp8Pass& fp8, Summed summed = Summed::along_rows) const;
  void multiply(const Operand& input, const Operand& weight, int64_t first_output,
                const Tensor& out, const Tensor& bias = {}, const Tensor& addend = {}) const;

  int64_t outputs() const { return weight_.shape().rows; }
  Tensor weight() const { return weight_.matrix(context_.params.dtype(), {0, outputs()}); }
  bool frozen() const { return weight_.frozen(); }
  /// What the backward pass needs of the input: nothing if nothing here is trained.
  Saved save_input(const Var& x) const { return frozen() && !adapted() ? Saved() : x.save(); }
  /// The node that will give the weight's gradient its input without a replay, if there is one.
  std::shared_ptr<ValueUse> lender_of(const Pass& pass, const Var& x) const {
    return frozen() || adapted() ? nullptr : pass.tape->lender_of(x);
  }

  /// The products here leave the adapter out, and the layers add it.
  bool adapted() const { return adapter_ && context_.adapter_on; }
  Adapter::Run begin_adapter(const Pass& pass, int64_t tokens) const;

  /// The output's gradient as the two products below take it.
  struct OutputGrad {
    Tensor plain;
    Operand operand;
  };
  OutputGrad prepare(const Tensor& grad) const;
  Tensor input_gradient(const OutputGrad& grad) const;
  void add_weight_gradient(const OutputGrad& grad, const Tensor& x, const Fp8Pass& fp8) const;
  /// The same, once the input is known.
  ValueUse weight_gradient_from(const OutputGrad& grad, const Fp8Pass& fp8) const;

 private:
  const LayerContext& context_;
  Param& weight_;
  Fp8Scaling* fp8_;  ///< Null unless this product takes 8-bit operands.
  int64_t fp8_product_;
  std::shared_ptr<const Adapter> adapter_;
};

/// Enters a region: each rank computes its share of every output segment, for all tokens.
class ColumnParallelLinear {
 public:
  ColumnParallelLinear(const LayerContext& context, const LinearSpec& spec);

  Var operator()(const Pass& pass, const Var& x, bool finds_bias_gradient = true) const;
  /// For whoever finds it instead.
  GradientSink bias_gradient() const { return gradient_or_absent(bias_); }
  /// Computes that value again, from what its backward pass keeps anyway. Collective.
  Saved replay(const Pass& pass, const Var& x) const;
  Tensor weight() const { return projection_.weight(); }
  bool adapted() const { return projection_.adapted(); }

 private:
  Tensor forward(const Tensor& x, const Fp8Pass& fp8, const Adapter::Run& adapter) const;

  const LayerContext& context_;
  Projection projection_;
  Param* bias_;
};

/// Leaves a region and joins the residual stream: residual + dropout(x W^T + bias). The residual
/// may be an empty Var.
class RowParallelLinear {
 public:
  RowParallelLinear(const LayerContext& context, const LinearSpec& spec, double dropout);

  Var operator()(const Pass& pass, const Var& x, const Var& residual) const;

 private:
  /// The ranks' sum of x W^T, for the tokens that this rank holds outside the region.
  Tensor summed_in_pieces(const Tensor& x, const Fp8Pass& fp8, const Adapter::Run& adapter) const;

  const LayerContext& context_;
  Projection projection_;
  Param* bias_;
  DropoutSite dropout_;
};

/// A small matrix that every rank holds whole, and applies to the tokens that it has.
class ReplicatedLinear {
 public:
  /// With `wide`, the output is in fp32.
  ReplicatedLinear(const LayerContext& context, const LinearSpec& spec, bool wide = false);

  Var operator()(const Pass& pass, const Var& x) const;
  bool frozen() const { return projection_.frozen(); }

 private:
  Backend& backend_;
  Projection projection_;
  Param* bias_;
  bool wide_;
};

/// A branch of the residual stream whose last step has not run yet. So `x + branch` can do a
/// product, the bias, the dropout and the sum as one op.
struct [[nodiscard]] Branch {
  Branch(const Pass& of, std::function<Var(const Var& stream)> last_step)
      : pass(of), join(std::move(last_step)) {}
  Branch(const RowParallelLinear& last, const Pass& of, Var input)
      : Branch(of, [&last, &of, x = std::move(input)](const Var& stream) {
          return last(of, x, stream);
        }) {}

  /// The branch's own value, where it joins no stream.
  Var alone() const { return join({}); }

  const Pass& pass;
  std::function<Var(const Var& stream)> join;
};

inline Var operator+(const Var& stream, const Branch& branch) { return branch.join(stream); }

}  // namespace bevatron
