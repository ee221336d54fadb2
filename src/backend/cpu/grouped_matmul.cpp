// All groups' products are one list of tasks. A task gathers the rows that it needs into its own
// scratch, so the sorted copy of the tokens never reaches memory.

#include <cstring>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/packing.h"

namespace bevatron::cpu {
namespace {

// A group's output is cut by its shape alone, into bands and those into tiles.
constexpr int64_t kMaxGroupBandRows = 768;
constexpr int64_t kGroupTileCols = 256;
constexpr int64_t kTasksPerThread = 4;

struct GroupTask {
  size_t group;
  int64_t row, col;
  Shape shape;
};

Division bands_of(const Matmul& op) {
  return Division::into_at_most(op.out.rows(), 16, kMaxGroupBandRows);
}

/// A task takes a whole band, unless that leaves too few for the threads.
std::vector<GroupTask> group_tasks(const std::vector<GroupedMatmul>& groups, int threads) {
  int64_t bands = 0;
  for (const GroupedMatmul& group : groups) bands += bands_of(group.all).count;
  const int64_t cuts =
      threads > 1 ? ceil_div(kTasksPerThread * threads, std::max<int64_t>(bands, 1)) : 1;
  std::vector<GroupTask> tasks;
  for (size_t group = 0; group < groups.size(); ++group) {
    const Matmul& op = groups[group].all;
    if (op.depth() == 0 && op.addend && op.addend.address() == op.out.address()) continue;
    const Division rows = bands_of(op);
    Division cols{op.out.cols(), kGroupTileCols, 1};
    cols.count = std::min(cuts, cols.units());
    for (int64_t i = 0; i < rows.count; ++i) {
      for (int64_t j = 0; j < cols.count; ++j) {
        tasks.push_back({group, rows.start(i), cols.start(j), {rows.size(i), cols.size(j)}});
      }
    }
  }
  return tasks;
}

Tensor gathered(Worker& worker, const Tensor& table, const Tensor& ids) {
  if (!ids) return table;
  // Rows a cache line longer than a power of two spread over the whole cache.
  const int64_t size = size_of(table.dtype());
  const int64_t bytes = table.cols() * size;
  const int64_t pitch = round_up(bytes, 128) + 64;
  const Tensor rows(nullptr, worker.scratch(ids.rows() * pitch / 4), table.dtype(),
                    {ids.rows(), pitch / size});
  for (int64_t row = 0; const int32_t id : ids.values<int32_t>()) {
    std::memcpy(rows.address(row++), table.address(id), bytes);
  }
  return rows.slice_cols(0, table.cols());
}

/// The product that gives one task's rectangle of the output.
Matmul task_product(Worker& worker, const GroupedMatmul& group, const GroupTask& task) {
  const auto [rows, cols] = task.shape;
  Matmul op = group.all;
  if (op.transpose_a) {
    op.a = gathered(worker, op.a.slice_cols(task.row, rows), group.a_ids);
  } else if (group.a_ids) {
    op.a = gathered(worker, op.a, group.a_ids.slice_rows(task.row, rows));
  } else {
    op.a = op.a.slice_rows(task.row, rows);
  }
  op.b = op.transpose_b ? op.b.slice_rows(task.col, cols)
                        : gathered(worker, op.b.slice_cols(task.col, cols), group.b_ids);
  if (op.bias) op.bias = op.bias.slice_rows(task.col, cols);
  for (Tensor* matrix : {&op.out, &op.addend}) {
    if (*matrix) *matrix = matrix->slice_rows(task.row, rows).slice_cols(task.col, cols);
  }
  return op;
}

}  // namespace

void CpuBackend::compute(const GroupedMatmul& op) {
  std::vector<GroupedMatmul> groups;
  for (int64_t index = 0; index < op.groups(); ++index) {
    const auto starts = op.offsets.values<int32_t>();
    GroupedMatmul& group = groups.emplace_back(op.group(starts, index));
    if (starts[index] < starts[index + 1] || !op.all.transpose_a) continue;
    group = {group.all};  // With no depth, there is nothing to gather.
    group.all.a = group.all.a.slice_rows(0, 0);
    group.all.b = group.all.b.slice_rows(0, 0);
  }
  if (bf16_units_) groups = bf16_units_->multiply(team_, groups);
  const std::vector<GroupTask> tasks = group_tasks(groups, team_.size());
  team_.for_tasks(std::ssize(tasks), [&](Worker& worker, int64_t index) {
    multiply_alone(worker, task_product(worker, groups[tasks[index].group], tasks[index]));
  });
}

}  // namespace bevatron::cpu
