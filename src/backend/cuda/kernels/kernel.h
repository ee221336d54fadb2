#pragma once

#include <variant>

#include "backend/cuda/kernels/attention.h"
#include "backend/cuda/kernels/causal_conv.h"
#include "backend/cuda/kernels/channel_scale.h"
#include "backend/cuda/kernels/delta_rule.h"
#include "backend/cuda/kernels/elementwise.h"
#include "backend/cuda/kernels/experts.h"
#include "backend/cuda/kernels/fp8.h"
#include "backend/cuda/kernels/library_support.h"
#include "backend/cuda/kernels/lookup.h"
#include "backend/cuda/kernels/narrow_state.h"
#include "backend/cuda/kernels/nf4.h"
#include "backend/cuda/kernels/norm.h"
#include "backend/cuda/kernels/objectives.h"
#include "backend/cuda/kernels/optimizer.h"
#include "backend/cuda/kernels/softmax.h"

namespace bevatron::cuda {
namespace kernels {

using AnyBody =
    std::variant<MoveBytes, Fill, FillNormal, DropoutAdd, DropoutAddStrips, Activate,
                 ActivateBackward, ActivateBackwardStrips, Rotate, GatherRows, ScatterAddRows, Norm,
                 NormBackwardOnce, NormBackwardRows, NormBackwardStrips, SumRows, SumStrips,
                 DotRows, ScaleChannels, ScaleChannelsBackward, AdjustLogits, SoftmaxStats,
                 CrossEntropy, AttentionWeights, AttentionWeightsBackward, AddSinks, MergeAttention,
                 SinkGradients, MeasureSpans, AddToTotal, AdamW, LinearUpdate, LargestMagnitude,
                 PackScaled, SplitFloats, Quantize, QuantizeTransposed, MeasureFp8Blocks,
                 RoundFp8Blocks, Widen, TransposeBytes, InvertScales, UpdateScales, SegmentTables,
                 DropoutSeed, MoveLogSums, SampleProduct, Convolve, ConvolveBackward,
                 ConvolveWeightStrips, DeltaGates, DeltaDirections, DeltaScan, DeltaScanBackward,
                 DeltaRowGradients, DeltaGateGradients, RowScaleGradient, MixRows, RouterScores,
                 ChooseExperts, RouterTermValues, RouteBackward, Jitter, WidenNf4, SumRuns,
                 PreferenceLoss, DivergenceSums, DivergenceLoss, StoreInPages>;

}  // namespace kernels

/// Any of the backend's kernels, with its operands.
struct Kernel {
  template <class Body>
  Kernel(const Body& chosen) : body(chosen) {}  // NOLINT(google-explicit-constructor)

  kernels::AnyBody body;
};

/// Whether a body runs once for each chunk, rather than on teams.
template <class Body>
concept RunsOnChunks = requires(const Body& body) { body.at(General{}, 0, 0); };

}  // namespace bevatron::cuda
