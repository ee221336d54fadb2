// The ops of the loss, the optimizer and 8-bit scaling.

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/kernels/kernel.h"
#include "base/numbers.h"

namespace bevatron::cuda {

void CudaBackend::compute(const AdjustLogits& op) {
  launch(kernels::AdjustLogits{kernels::SoftCap(op.options), op.logits});
}

void CudaBackend::compute(const SoftmaxStats& op) {
  launch(kernels::SoftmaxStats{kernels::Logits(op.shard), op.stats});
}

void CudaBackend::compute(const CrossEntropy& op) {
  const LogitShard& shard = op.shard;
  const Tensor losses = op.losses ? op.losses : empty(DType::f64, {shard.logits.rows()});
  launch(kernels::CrossEntropy{kernels::Logits(shard), op.stats, array_of<float>(op.mask),
                               losses.data<double>(), op.gradient, op.gradient_scale});
  launch(kernels::AddToTotal{losses.data<double>(), losses.rows(), op.total.data<double>()});
}

void CudaBackend::compute(const DivergenceSums& op) {
  launch(kernels::DivergenceSums{kernels::DivergenceSides(op.divergence), op.sums});
}

void CudaBackend::compute(const DivergenceLoss& op) {
  const Tensor losses = empty(DType::f64, op.mask.shape());
  launch(kernels::DivergenceLoss{kernels::DivergenceSides(op.divergence), op.sums,
                                 array_of<float>(op.mask), losses.data<double>(), op.gradient,
                                 op.gradient_scale});
  launch(kernels::AddToTotal{losses.data<double>(), losses.rows(), op.total.data<double>()});
}

void CudaBackend::compute(const SumRuns& op) {
  launch(kernels::SumRuns{array_of<double>(op.values), array_of<int32_t>(op.offsets),
                          array_of<double>(op.sums), op.sums.rows()});
}

void CudaBackend::compute(const PreferenceLoss& op) {
  launch(kernels::PreferenceLoss{PreferenceRows(op)});
}

void CudaBackend::measure(const Tensor& x, bool count_zeros, const Tensor& total) {
  const Tensor sums = empty(DType::f64, {ceil_div(x.count(), kernels::MeasureSpans::kSpan)});
  launch(kernels::MeasureSpans{as_row(x), count_zeros, sums.data<double>()});
  launch(kernels::AddToTotal{sums.data<double>(), sums.rows(), total.data<double>()});
}

void CudaBackend::compute(const SumSquares& op) { measure(op.x, false, op.total); }

void CudaBackend::compute(const CountZeros& op) { measure(op.x, true, op.total); }

void CudaBackend::compute(const AdamStep& op) {
  const auto single = [](double value) { return static_cast<float>(value); };
  launch(kernels::AdamW{.master = as_row(op.master),
                        .grad = as_row(op.grad),
                        .mean = as_row(op.mean),
                        .variance = as_row(op.variance),
                        .narrow = as_row(op.narrow),
                        .guard = kernels::Guard(op.guard),
                        .mean_keep = single(op.beta1),
                        .mean_gain = single(1 - op.beta1),
                        .variance_keep = single(op.beta2),
                        .variance_gain = single(1 - op.beta2),
                        .step_size = single(op.lr / (1 - std::pow(op.beta1, op.step))),
                        .variance_correction = single(1 / (1 - std::pow(op.beta2, op.step))),
                        .epsilon = single(op.epsilon),
                        .decay = single(op.lr * op.weight_decay),
                        .undecayed = std::to_array(op.undecayed.runs)});
}

void CudaBackend::compute(const LinearUpdate& op) {
  launch(kernels::LinearUpdate{as_row(op.target), as_row(op.grad), as_row(op.other),
                               as_row(op.narrow), kernels::Guard(op.guard),
                               static_cast<float>(op.keep), static_cast<float>(op.other_factor),
                               op.grad_factor, op.sign_of_other});
}

void CudaBackend::compute(const LargestMagnitude& op) {
  launch(kernels::LargestMagnitude{as_row(op.x), array_of<float>(op.largest)});
}

void CudaBackend::compute(const PackScaled& op) {
  launch(kernels::PackScaled{as_row(op.wide), as_row(op.packed), array_of<float>(op.largest),
                             op.top_exponent(), op.floor(), op.unpack});
}

void CudaBackend::compute(const SplitFloats& op) {
  launch(kernels::SplitFloats{as_row(op.whole), as_row(op.high), as_row(op.low), op.join});
}

void CudaBackend::compute(const WidenNf4& op) {
  launch(kernels::WidenNf4{op.blocks, op.skipped, op.out});
}

void CudaBackend::compute(const Quantize& op) {
  const kernels::Quantize plain{op.x, array_of<float>(op.scale), op.out, array_of<float>(op.amax)};
  if (!op.transposed) return launch(plain);
  launch(kernels::QuantizeTransposed{plain, op.transposed});
}

void CudaBackend::compute(const RoundToFp8& op) {
  const Tensor largest = zeros(DType::f32, op.blocks());
  const auto [rows, cols] = op.block;
  launch(kernels::MeasureFp8Blocks{op.x, largest, rows, cols, op.strips_per_block()});
  launch(kernels::RoundFp8Blocks{op.x, largest, rows, cols, op.out, op.format});
}

void CudaBackend::compute(const ScaleUpdate& op) {
  const Tensor old_history = site_.converted(op.history, DType::f32);
  launch(
      kernels::UpdateScales{op.amax, old_history, op.history, op.scales, op.limit, op.use_largest});
}

}  // namespace bevatron::cuda
