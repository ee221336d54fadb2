// The ops of a mixture of experts.

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/kernels/kernel.h"

namespace bevatron::cuda {

void CudaBackend::compute(const GroupedMatmul& op) {
  const auto picked = [&](const Tensor& table, const Tensor& ids) {
    if (!ids) return table;
    Tensor rows = site_.aligned(table.dtype(), {ids.rows(), table.cols()});
    compute(GatherRows{{table, ids}, rows});
    return rows;
  };
  GroupedMatmul sorted{op.all, op.offsets};
  sorted.all.a = picked(op.all.a, op.a_ids);
  sorted.all.b = picked(op.all.b, op.b_ids);
  const Tensor starts = uploaded_values(op.offsets);
  for (int64_t index = 0; index < op.groups(); ++index) {
    products_.multiply_of_any_size(sorted.group(starts.values<int32_t>(), index).all);
  }
}

void CudaBackend::compute(const MixRows& op) {
  launch(kernels::MixRows{op.rows, array_of<int32_t>(op.places), array_of<float>(op.weights),
                          op.terms(), op.out});
}

void CudaBackend::compute(const Route& op) {
  const int64_t tokens = op.logits.rows();
  const Tensor sums = empty(DType::f32, {tokens, op.options.groups});
  const Tensor places =
      empty(DType::i32, {tokens, router_rows::Choice::scratch_places(op.options)});
  launch(
      kernels::RouterScores{op.options.score, op.logits, op.scores, array_of<float>(op.log_sums)});
  launch(kernels::ChooseExperts{tokens, {op, sums, places}});
}

void CudaBackend::compute(const RouterLoss& op) {
  const Tensor values = empty(DType::f64, {op.scores.rows()});
  launch(kernels::RouterTermValues{
      values.rows(), {op.terms, op.scores, op.log_sums}, values.data<double>()});
  launch(kernels::AddToTotal{values.data<double>(), values.rows(), op.total.data<double>()});
}

void CudaBackend::compute(const RouteBackward& op) {
  launch(kernels::RouteBackward{op.logits_grad.rows(), router_rows::Gradient(op)});
}

void CudaBackend::compute(const Jitter& op) {
  launch(kernels::Jitter{op.x, DropoutMask(op.noise), static_cast<float>(op.noise.rate), op.out});
}

}  // namespace bevatron::cuda
