#include <cstring>

#include "backend/cpu/cpu_backend.h"

namespace bevatron::cpu {

void CpuBackend::gather_rows(const RowLookup& lookup, const Tensor& out) {
  require(lookup.table.dtype() == out.dtype(), "gather_rows: the types differ");
  const auto ids = lookup.ids.values<int32_t>();
  const int64_t row_bytes = out.cols() * size_of(out.dtype());
  team_.for_rows(out.shape(), [&](Worker& /*worker*/, int64_t first, int64_t end) {
    for (int64_t token = first; token < end; ++token) {
      const int64_t row = ids[token] - lookup.first_id;
      if (row >= 0 && row < lookup.table.rows()) {
        std::memcpy(out.address(token), lookup.table.address(row), row_bytes);
      } else {
        std::memset(out.address(token), 0, row_bytes);
      }
    }
  });
}

void CpuBackend::scatter_add_rows(const Tensor& rows, const RowLookup& lookup) {
  const auto ids = lookup.ids.values<int32_t>();
  const Tensor& table = lookup.table;
  // Each row of the table belongs to one task, which meets its tokens in order.
  const int64_t tasks =
      std::min<int64_t>(team_.size(), ceil_div(rows.count(), Team::kTaskElements));
  team_.for_tasks(tasks, [&](Worker& worker, int64_t task) {
    float* values = worker.scratch_for(rows, rows.cols());
    float* buffer = worker.scratch_for(table, rows.cols());
    for (int64_t token = 0; token < rows.rows(); ++token) {
      const int64_t row = ids[token] - lookup.first_id;
      if (row < 0 || row >= table.rows() || row % tasks != task) continue;
      worker.read_row(table, row, buffer);
      float* sum = Worker::output(table, row, buffer);
      worker.add(worker.read_row(rows, token, values), sum, rows.cols());
      worker.write_row(sum, table, row);
    }
  });
}

}  // namespace bevatron::cpu
