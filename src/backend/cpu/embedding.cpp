#include <cstring>

#include "backend/cpu/cpu_backend.h"

namespace bevatron::cpu {

void CpuBackend::compute(const GatherRows& op) {
  require(op.lookup.table.dtype() == op.out.dtype(), "gather_rows: the types differ");
  const auto ids = op.lookup.ids.values<int32_t>();
  const int64_t row_bytes = op.out.cols() * size_of(op.out.dtype());
  team_.for_ranges(op.out.rows(), rows_per_task(op.out.shape()),
                   [&](Worker& /*worker*/, int64_t first, int64_t end) {
                     for (int64_t token = first; token < end; ++token) {
                       const int64_t row = ids[token] - op.lookup.first_id;
                       if (row >= 0 && row < op.lookup.table.rows()) {
                         std::memcpy(op.out.address(token), op.lookup.table.address(row),
                                     row_bytes);
                       } else {
                         std::memset(op.out.address(token), 0, row_bytes);
                       }
                     }
                   });
}

void CpuBackend::compute(const ScatterAddRows& op) {
  const auto ids = op.lookup.ids.values<int32_t>();
  const Tensor& table = op.lookup.table;
  // Each row of the table belongs to one task, which meets its tokens in order.
  const int64_t tasks =
      std::min<int64_t>(team_.size(), ceil_div(op.rows.count(), Team::kTaskElements / 4));
  team_.for_tasks(tasks, [&](Worker& worker, int64_t task) {
    float* values = worker.scratch_for(op.rows, op.rows.cols());
    float* buffer = worker.scratch_for(table, op.rows.cols());
    for (int64_t token = 0; token < op.rows.rows(); ++token) {
      const int64_t row = ids[token] - op.lookup.first_id;
      if (row < 0 || row >= table.rows() || row % tasks != task) continue;
      worker.read_row(table, row, buffer);
      float* sum = Worker::output(table, row, buffer);
      worker.add(worker.read_row(op.rows, token, values), sum, op.rows.cols());
      worker.write_row(sum, table, row);
    }
  });
}

void CpuBackend::compute(const MixRows& op) {
  const int64_t width = op.out.cols();
  team_.for_rows({op.out.rows(), width * op.terms()},
                 [&](Worker& worker, int64_t first, int64_t end) {
                   float* values = worker.scratch_for(op.rows, width);
                   float* buffer = worker.scratch_for(op.out, width);
                   for (int64_t token = first; token < end; ++token) {
                     float* out = Worker::output(op.out, token, buffer);
                     const float* sum = nullptr;
                     for (int64_t i = 0; i < op.terms(); ++i) {
                       const int64_t row = op.places ? op.places.data<int32_t>(token)[i] : token;
                       if (row < 0) continue;
                       const float weight = op.weights ? op.weights.data<float>(token)[i] : 1;
                       worker.scale(worker.read_row(op.rows, row, values), weight, sum, out, width);
                       sum = out;
                     }
                     if (sum == nullptr) std::fill_n(out, width, 0.0F);
                     worker.write_row(out, op.out, token);
                   }
                 });
}

}  // namespace bevatron::cpu
