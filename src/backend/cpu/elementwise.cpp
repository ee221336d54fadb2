// Ops in which each element, or each pair, stands alone.

#include <cstring>

#include "backend/cpu/cpu_backend.h"

namespace bevatron::cpu {
namespace {

/// Calls body(worker, row, col, count) for runs of elements that cover tensors of this shape. With
/// `contiguous`, a run starts in row 0 and carries on across rows, which suits long vectors.
template <class Body>
void for_runs(Team& team, Shape shape, bool contiguous, const Body& body) {
  if (contiguous) {
    team.for_ranges(
        shape.count(), Team::kTaskElements,
        [&](Worker& worker, int64_t first, int64_t end) { body(worker, 0, first, end - first); });
  } else {
    team.for_tasks(shape.rows,
                   [&](Worker& worker, int64_t row) { body(worker, row, 0, shape.cols); });
  }
}

}  // namespace

std::string CpuBackend::description() const {
  return fmt::format("cpu ({} thread{}, {}{})", team_.size(), team_.size() == 1 ? "" : "s",
                     team_.kernels().target, bf16_units_ ? ", oneDNN bf16" : "");
}

void CpuBackend::compute(const Fill& op) {
  for_runs(team_, op.out.shape(), op.out.contiguous(),
           [&](Worker& worker, int64_t row, int64_t col, int64_t count) {
             if (op.value == 0) {
               std::memset(op.out.address(row, col), 0, count * size_of(op.out.dtype()));
               return;
             }
             float* values = worker.scratch(count);
             std::fill_n(values, count, op.value);
             worker.write(values, op.out, row, col, count);
           });
}

void CpuBackend::compute(const FillNormal& op) {
  team_.for_rows(op.out.shape(), [&](Worker& worker, int64_t first, int64_t end) {
    float* buffer = worker.scratch_for(op.out, op.out.cols());
    for (int64_t row = first; row < end; ++row) {
      float* values = Worker::output(op.out, row, buffer);
      worker.kernels.row.normal(op.key.with(op.first_row + row), op.first_col,
                                static_cast<float>(op.deviation), values, op.out.cols());
      worker.write_row(values, op.out, row);
    }
  });
}

void CpuBackend::compute(const Copy& op) {
  require(op.from.shape() == op.to.shape(), "copy: the shapes differ");
  for_runs(team_, op.to.shape(), op.from.contiguous() && op.to.contiguous(),
           [&](Worker& worker, int64_t row, int64_t col, int64_t count) {
             if (op.from.dtype() == op.to.dtype()) {
               std::memcpy(op.to.address(row, col), op.from.address(row, col),
                           count * size_of(op.to.dtype()));
               return;
             }
             const Block values =
                 worker.read(op.from, row, col, {1, count}, worker.scratch_for(op.from, count));
             worker.write(values.data, op.to, row, col, count);
           });
}

void CpuBackend::compute(const DropoutAdd& op) {
  const RowDropout dropout{op.dropout.key, static_cast<uint32_t>(op.first_col),
                           op.dropout.threshold(), op.dropout.keep_scale() * op.scale};
  const RowType type(team_.kernels(), {&op.x, &op.bias, &op.residual, &op.out});
  PartialSums sums(*this, op.out.shape(), {op.out_sum});
  sums.run(team_, type, [&](RowBlock& block) {
    block.kernels.dropout_add(
        {.shape = {block.rows, op.out.cols()},
         .x = block.read(op.x),
         .bias = block.read_vector(op.bias),
         .residual = block.read(op.residual),
         .out = block.write(op.out),
         .dropout = dropout,
         .token_keys = op.dropout ? block.per_row<int64_t>(op.dropout.token_keys) : nullptr,
         .out_sums = sums.of(block, 0)});
  });
}

void CpuBackend::compute(const Rotation& op) {
  const int64_t pairs = op.table.cols() / 2;
  for_blocks(team_, RowType(team_.kernels(), {&op.x}), op.x.shape(), [&](RowBlock& block) {
    const TypedRows x = block.modify(op.x);
    const int32_t* positions = block.per_row<int32_t>(op.positions);
    float* by_element = op.interleaved ? block.worker.scratch(4 * pairs) : nullptr;
    for (int64_t r = 0; r < block.rows; ++r) {
      const float* angles = op.table.data<float>(positions[r]);
      RotationRow row{
          x.row<void>(r), x.stride,       op.x.cols() / op.head_size, op.head_size, pairs,
          angles,         angles + pairs, op.inverse ? -1.0F : 1.0F};
      if (!op.interleaved) {
        block.kernels.rotate_halves(row);
        continue;
      }
#pragma omp simd
      for (int64_t j = 0; j < 2 * pairs; ++j) {
        by_element[2 * j] = j < pairs ? angles[j] : -angles[j];
        by_element[2 * j + 1] = angles[j];
      }
      row.cos = by_element;
      row.sin = by_element + 2 * pairs;
      block.kernels.rotate_neighbours(row);
    }
  });
}

}  // namespace bevatron::cpu
