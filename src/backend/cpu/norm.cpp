// Norms, and the sums over rows that their gradients and those of biases need.

#include "backend/cpu/cpu_backend.h"

namespace bevatron::cpu {

namespace {

/// What both passes have.
template <class Op>
NormRows norm_rows_of(const Op& op, RowBlock& block) {
  return {.options = op.options,
          .shape = {block.rows, op.x.cols()},
          .run = op.gain.count(),
          .x = block.read(op.x),
          .gain = block.read_vector(op.gain),
          .bias = block.read_vector(op.bias),
          .out = block.write(op.out)};
}

}  // namespace

void CpuBackend::sum_partials(const Tensor& partials, const GradientSink& out) {
  if (!out.sum) return;
  const int64_t step = round_up(ceil_div(Team::kTaskElements / 2, partials.rows() + 1), 16);
  team_.for_ranges(partials.cols(), step, [&](Worker& worker, int64_t first, int64_t end) {
    float* sum = out.sum.data<float>() + first;
    if (!out.accumulate) std::fill_n(sum, end - first, 0.0F);
    for (int64_t row = 0; row < partials.rows(); ++row) {
      worker.add(partials.data<float>(row) + first, sum, end - first);
    }
  });
}

// Its tasks divide the columns too, since a few rows may be very long.
void CpuBackend::compute(const SumRows& op) {
  if (!op.out.sum) return;
  constexpr int64_t kCols = 4096;
  const RowType type(team_.kernels(), {&op.x});
  const PartialSums sums(*this, op.x.shape(), {op.out});
  const int64_t pieces = ceil_div(op.x.cols(), kCols);
  team_.for_tasks(ceil_div(op.x.rows(), sums.step()) * pieces, [&](Worker& worker, int64_t task) {
    const int64_t first = task / pieces * sums.step();
    const int64_t col = task % pieces * kCols;
    const Tensor piece = op.x.slice_cols(col, std::min(kCols, op.x.cols() - col));
    float* own = sums.of(task / pieces, 0) + col;
    std::fill_n(own, round_up(piece.cols(), kColumnGroup), 0.0F);
    for_blocks(worker, type, first, std::min(first + sums.step(), piece.rows()), piece.cols(),
               [&](RowBlock& block) {
                 block.kernels.sum_rows(block.read(piece), {block.rows, piece.cols()}, own);
               });
  });
  sums.finish(team_, type);
}

void CpuBackend::compute(const Normalize& op) {
  for_blocks(team_, RowType(team_.kernels(), {&op.x, &op.gain, &op.bias, &op.out}), op.x.shape(),
             [&](RowBlock& block) { block.kernels.norm(norm_rows_of(op, block)); });
}

void CpuBackend::compute(const NormBackward& op) {
  const RowType type(team_.kernels(),
                     {&op.x, &op.gain, &op.bias, &op.out, &op.out_grad, &op.addend, &op.x_grad});
  PartialSums sums(*this, op.x.shape(), {op.gain_grad, op.bias_grad, op.addend_sum});
  sums.run(team_, type, [&](RowBlock& block) {
    NormRows rows = norm_rows_of(op, block);
    rows.out_grad = block.read(op.out_grad);
    rows.addend = block.read(op.addend);
    rows.x_grad = block.write(op.x_grad);
    rows.gain_sums = sums.of(block, 0);
    rows.bias_sums = sums.of(block, 1);
    rows.addend_sums = sums.of(block, 2);
    block.kernels.norm_backward(rows);
  });
}

}  // namespace bevatron::cpu
