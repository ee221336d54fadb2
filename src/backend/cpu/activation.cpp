#include "backend/cpu/cpu_backend.h"

namespace bevatron::cpu {
namespace {

/// What both passes have.
template <class Op>
ActivationRows activation_rows(const Op& op, RowBlock& block) {
  return {.kind = op.kind,
          .limits = op.limits,
          .shape = {block.rows, op.x.cols()},
          .x = block.read(op.x),
          .factor = block.read(op.factor),
          .out = block.write(op.out),
          .row_scales = block.per_row<float>(op.row_scales)};
}

}  // namespace

void CpuBackend::compute(const Activate& op) {
  if (is_gated(op.kind)) return compute(op.without_gated_kind());
  for_blocks(team_, RowType(team_.kernels(), {&op.x, &op.factor, &op.out}), op.x.shape(),
             [&](RowBlock& block) { block.kernels.activate(activation_rows(op, block)); });
}

void CpuBackend::compute(const ActivateBackward& op) {
  if (is_gated(op.kind)) return compute(op.without_gated_kind());
  const RowType type(team_.kernels(),
                     {&op.x, &op.factor, &op.out, &op.out_grad, &op.x_grad, &op.factor_grad});
  PartialSums sums(*this, op.x.shape(), {op.x_grad_sum, op.factor_grad_sum});
  sums.run(team_, type, [&](RowBlock& block) {
    ActivationRows rows = activation_rows(op, block);
    rows.out_grad = block.read(op.out_grad);
    rows.x_grad = block.write(op.x_grad);
    rows.factor_grad = block.write(op.factor_grad);
    rows.row_scales_grad = block.per_row<float>(op.row_scales_grad);
    rows.x_grad_sums = sums.of(block, 0);
    rows.factor_grad_sums = sums.of(block, 1);
    block.kernels.activate_backward(rows);
  });
}

}  // namespace bevatron::cpu
