// The ops of a layer's forward and backward passes.

#include <algorithm>

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/kernels/kernel.h"

namespace bevatron::cuda {
namespace {

/// Whether these can each be taken as one long row, which suits vectors: they are single columns.
bool all_contiguous(std::initializer_list<const Tensor*> tensors) {
  return std::ranges::all_of(tensors, [](const Tensor* tensor) { return tensor->contiguous(); });
}

View view_of(const Tensor& tensor, bool as_one_row) {
  return as_one_row ? as_row(tensor) : View(tensor);
}

View as_bytes(View view) {
  view.cols *= size_of(view.dtype);
  return view;
}

/// An absent tensor stays absent.
View first_columns(const Tensor& tensor, int64_t count) {
  return tensor ? View(tensor.slice_cols(0, count)) : View();
}

bool is_float(DType dtype) { return dtype == DType::f32 || size_of(dtype) == 2; }
bool is_fp8(DType dtype) { return dtype == DType::e4m3 || dtype == DType::e5m2; }

}  // namespace

void CudaBackend::compute(const Fill& op) {
  const View view = view_of(op.out, op.out.contiguous());
  if (op.value == 0) return launch(kernels::MoveBytes{{}, as_bytes(view)});
  require(is_float(op.out.dtype()), "fill: only zero suits this type");
  launch(kernels::Fill{view, op.value});
}

void CudaBackend::compute(const FillNormal& op) {
  launch(kernels::FillNormal{op.out, op.key, static_cast<float>(op.deviation), op.first_row,
                             op.first_col});
}

void CudaBackend::compute(const Copy& op) {
  require(op.from.shape() == op.to.shape(), "copy: the shapes differ");
  const bool flat = all_contiguous({&op.from, &op.to});
  const View source = view_of(op.from, flat);
  const View target = view_of(op.to, flat);
  if (op.from.dtype() == op.to.dtype()) {
    launch(kernels::MoveBytes{as_bytes(source), as_bytes(target)});
  } else if (is_float(op.from.dtype()) && is_fp8(op.to.dtype())) {
    compute(Quantize{op.from, {}, op.to, {}});
  } else if (is_fp8(op.from.dtype()) && is_float(op.to.dtype())) {
    launch(kernels::Widen{source, target});
  } else {
    require(is_float(op.from.dtype()) && is_float(op.to.dtype()), "copy: no such conversion");
    launch(kernels::DropoutAdd{.x = source, .out = target});
  }
}

void CudaBackend::compute(const DropoutAdd& op) {
  const bool flat =
      !op.bias && !op.dropout && !op.out_sum.sum && all_contiguous({&op.x, &op.residual, &op.out});
  const kernels::DropoutAdd kernel{view_of(op.x, flat),
                                   as_row(op.bias),
                                   view_of(op.residual, flat),
                                   DropoutMask(op.dropout),
                                   view_of(op.out, flat),
                                   {},
                                   op.scale,
                                   op.first_col};
  if (!op.out_sum.sum) return launch(kernel);
  const Tensor strips = strips_for(op.out, op.out_sum);
  launch(kernels::DropoutAddStrips{kernel, strips});
  sum_strips(strips, op.out_sum);
}

void CudaBackend::compute(const Activate& op) {
  if (is_gated(op.kind)) return compute(op.without_gated_kind());
  launch(kernels::Activate{op.kind, op.x, op.factor, op.out, kernels::Limits(op.limits),
                           array_of<float>(op.row_scales)});
}

void CudaBackend::compute(const ActivateBackward& op) {
  if (is_gated(op.kind)) return compute(op.without_gated_kind());
  const kernels::Limits limits(op.limits);
  if (op.row_scales) {
    launch(kernels::RowScaleGradient{op.kind, op.x, op.factor, op.out_grad, limits,
                                     array_of<float>(op.row_scales_grad)});
  }
  const kernels::ActivateBackward kernel{
      op.kind,   op.x,           op.factor, op.out_grad,
      op.x_grad, op.factor_grad, limits,    array_of<float>(op.row_scales),
      op.out};
  if (!op.x_grad_sum.sum && !op.factor_grad_sum.sum) return launch(kernel);
  const Tensor x_strips = strips_for(op.x, op.x_grad_sum);
  const Tensor factor_strips = strips_for(op.x, op.factor_grad_sum);
  launch(kernels::ActivateBackwardStrips{kernel, x_strips, factor_strips});
  sum_strips({{x_strips, op.x_grad_sum}, {factor_strips, op.factor_grad_sum}});
}

void CudaBackend::compute(const Matmul& op) { products_.multiply(op); }

void CudaBackend::compute(const Attention& op) {
  require(op.causal || op.window == 0, "attention: a window needs a causal mask");
  attention_.forward(op);
}

void CudaBackend::compute(const AttentionBackward& op) {
  const Attention& forward = op.forward;
  attention_.backward(forward, op.grads);
  if (!op.grads.sinks.sum) return;
  const auto [first, count] = queries_in(segments_of(*this, forward));
  const Tensor strips = site_.aligned(DType::f32, {kernels::strips_in(count), forward.heads()});
  launch(kernels::SinkGradients{
      as_row(forward.sinks), first_columns(forward.out.slice_rows(first, count), forward.head_size),
      first_columns(op.grads.out.slice_rows(first, count), forward.head_size),
      forward.log_sum.slice_cols(first, count), strips});
  sum_strips(strips, op.grads.sinks);
}

void CudaBackend::compute(const MergeAttention& op) {
  launch(kernels::MergeAttention{first_columns(op.part, op.head_size()), op.part_log_sum,
                                 first_columns(op.out, op.head_size()), op.log_sum});
}

Tensor CudaBackend::strips_for(const Tensor& x, const GradientSink& sink) {
  if (!sink.sum) return {};
  const int64_t width = sink.sum.count();
  const int64_t runs = width > 0 ? x.cols() / width : 1;
  return site_.aligned(DType::f32, {kernels::strips_in(x.rows()) * runs, width});
}

void CudaBackend::sum_strips(std::initializer_list<std::pair<Tensor, GradientSink>> sums) {
  kernels::SumStrips kernel;
  require(sums.size() <= std::size(kernel.jobs), "too many sums for one launch");
  for (const auto& [strips, sink] : sums) {
    if (sink.sum) kernel.jobs[kernel.count++] = {strips, as_row(sink.sum), sink.accumulate};
  }
  if (kernel.count > 0) launch(kernel);
}

void CudaBackend::compute(const SumRows& op) {
  const Tensor strips = strips_for(op.x, op.out);
  launch(kernels::SumRows{op.x, strips});
  sum_strips(strips, op.out);
}

void CudaBackend::compute(const Normalize& op) {
  const int64_t width = op.gain.count();
  launch(kernels::Norm{{op.options, op.x.cols() / width},
                       first_columns(op.x, width),
                       as_row(op.gain),
                       as_row(op.bias),
                       first_columns(op.out, width)});
}

void CudaBackend::compute(const NormBackward& op) {
  const Tensor gain_strips = strips_for(op.x, op.gain_grad);
  const Tensor bias_strips = strips_for(op.x, op.bias_grad);
  const Tensor addend_strips = strips_for(op.x, op.addend_sum);
  const int64_t width = op.gain.count();
  const int64_t runs = op.x.cols() / width;
  const kernels::NormGradients operands{{op.options, runs},
                                        first_columns(op.x, width),
                                        as_row(op.gain),
                                        first_columns(op.out_grad, width),
                                        first_columns(op.addend, width),
                                        first_columns(op.x_grad, width),
                                        gain_strips,
                                        bias_strips,
                                        addend_strips,
                                        first_columns(op.out, width),
                                        as_row(op.bias)};
  if (width <= kernels::kWidestHeld) {
    launch(kernels::NormBackwardOnce{operands});
  } else {
    const Tensor scratch = empty(DType::u8, {op.x.rows() * runs, sizeof(kernels::RowMoments)});
    auto* moments = reinterpret_cast<kernels::RowMoments*>(scratch.address());
    launch(kernels::NormBackwardRows{operands, moments});
    launch(kernels::NormBackwardStrips{operands, moments});
  }
  sum_strips(
      {{gain_strips, op.gain_grad}, {bias_strips, op.bias_grad}, {addend_strips, op.addend_sum}});
}

void CudaBackend::compute(const DotRows& op) {
  launch(kernels::DotRows{op.a, op.b, as_row(op.gain), op.out});
}

void CudaBackend::compute(const ChannelScale& op) {
  launch(kernels::ScaleChannels{op.x, as_row(op.gain), kernels::RowFactor(op.norm), op.addend,
                                op.out});
}

void CudaBackend::compute(const ChannelScaleBackward& op) {
  const Tensor strips = strips_for(op.x, op.gain_grad);
  launch(kernels::ScaleChannelsBackward{op.x, as_row(op.gain), kernels::RowFactor(op.norm),
                                        op.out_grad, op.dots, op.x_grad, strips});
  sum_strips(strips, op.gain_grad);
}

void CudaBackend::compute(const Rotation& op) {
  launch(kernels::Rotate{op.x, array_of<int32_t>(op.positions), op.table, op.head_size,
                         op.interleaved, op.inverse ? -1.0F : 1.0F});
}

void CudaBackend::compute(const GatherRows& op) {
  require(is_float(op.lookup.table.dtype()), "gather_rows: not a floating-point table");
  launch(kernels::GatherRows{op.lookup.table, array_of<int32_t>(op.lookup.ids), op.lookup.first_id,
                             op.out});
}

// The host has the ids and runs ahead of the GPU, so it is the host that sorts them.
void CudaBackend::compute(const ScatterAddRows& op) {
  const Tensor ids = uploaded_values(op.lookup.ids);
  std::vector<std::pair<int32_t, int32_t>> rows_and_tokens;
  for (int32_t token = 0; const int32_t id : ids.values<int32_t>()) {
    const int64_t row = id - op.lookup.first_id;
    if (row >= 0 && row < op.lookup.table.rows()) rows_and_tokens.emplace_back(row, token);
    ++token;
  }
  if (rows_and_tokens.empty()) return;
  std::ranges::sort(rows_and_tokens);

  std::vector<int32_t> tokens;
  std::vector<int32_t> table_rows;
  std::vector<int32_t> run_starts;
  for (const auto& [row, token] : rows_and_tokens) {
    if (table_rows.empty() || table_rows.back() != row) {
      table_rows.push_back(row);
      run_starts.push_back(static_cast<int32_t>(tokens.size()));
    }
    tokens.push_back(token);
  }
  run_starts.push_back(static_cast<int32_t>(tokens.size()));

  const int64_t runs = std::ssize(table_rows);
  std::vector<int32_t> lists = std::move(table_rows);
  lists.insert(lists.end(), run_starts.begin(), run_starts.end());
  lists.insert(lists.end(), tokens.begin(), tokens.end());
  const Tensor uploaded = upload(Tensor::borrow(std::span(lists)));
  launch(kernels::ScatterAddRows{op.rows, op.lookup.table, runs, uploaded.data<int32_t>(),
                                 uploaded.data<int32_t>(runs),
                                 uploaded.data<int32_t>(2 * runs + 1)});
}

}  // namespace bevatron::cuda
