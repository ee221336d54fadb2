#pragma once

#include <variant>

#include "ops/activation.h"
#include "ops/attention.h"
#include "ops/channel_scale.h"
#include "ops/delta_net.h"
#include "ops/divergence.h"
#include "ops/elementwise.h"
#include "ops/fp8.h"
#include "ops/lookup.h"
#include "ops/loss.h"
#include "ops/matmul.h"
#include "ops/narrow_state.h"
#include "ops/nf4.h"
#include "ops/norm.h"
#include "ops/optimizer.h"
#include "ops/paged_attention.h"
#include "ops/preference.h"
#include "ops/rotary.h"
#include "ops/routing.h"

/// The list of all ops. See op.h for what each one has.
// clang-format off
#define BEVATRON_FOR_EACH_OP(X) \
  X(Fill) \
  X(FillNormal) \
  X(Copy) \
  X(DropoutAdd) \
  X(Activate) \
  X(ActivateBackward) \
  X(Matmul) \
  X(GroupedMatmul) \
  X(WidenNf4) \
  X(SumRows) \
  X(Normalize) \
  X(NormBackward) \
  X(DotRows) \
  X(ChannelScale) \
  X(ChannelScaleBackward) \
  X(Rotation) \
  X(Attention) \
  X(AttentionBackward) \
  X(MergeAttention) \
  X(StoreInPages) \
  X(PagedAttention) \
  X(CausalConv) \
  X(CausalConvBackward) \
  X(DeltaRule) \
  X(DeltaRuleBackward) \
  X(GatherRows) \
  X(ScatterAddRows) \
  X(MixRows) \
  X(Route) \
  X(RouterLoss) \
  X(RouteBackward) \
  X(Jitter) \
  X(AdjustLogits) \
  X(SoftmaxStats) \
  X(CrossEntropy) \
  X(DivergenceSums) \
  X(DivergenceLoss) \
  X(SumRuns) \
  X(PreferenceLoss) \
  X(SumSquares) \
  X(CountZeros) \
  X(AdamStep) \
  X(LinearUpdate) \
  X(LargestMagnitude) \
  X(PackScaled) \
  X(SplitFloats) \
  X(Quantize) \
  X(RoundToFp8) \
  X(ScaleUpdate)
// clang-format on

namespace bevatron {

namespace detail {
template <class Ignored, class... Ops>
using PointerToOneOf = std::variant<const Ops*...>;
}  // namespace detail

#define BEVATRON_AFTER_COMMA(Op) , Op
using AnyOp = detail::PointerToOneOf<void BEVATRON_FOR_EACH_OP(BEVATRON_AFTER_COMMA)>;
#undef BEVATRON_AFTER_COMMA

/// What runs ops. The caller owns every output, an op never communicates, and its result depends
/// only on its operands, not on the number of threads.
class OpRunner {
 public:
  virtual ~OpRunner() = default;

  virtual Tensor empty(DType dtype, Shape shape) = 0;
  /// A copy of host memory on the device. `host` is not needed afterwards.
  virtual Tensor upload(const Tensor& host) = 0;
  virtual void run_any(AnyOp op) = 0;

  template <class Op>
  void run(const Op& op) {
    run_any(&op);
  }
  Tensor empty_like(const Tensor& tensor) { return empty(tensor.dtype(), tensor.shape()); }
  Tensor zeros(DType dtype, Shape shape) {
    Tensor tensor = empty(dtype, shape);
    run(Fill{tensor, 0});
    return tensor;
  }
};

}  // namespace bevatron
