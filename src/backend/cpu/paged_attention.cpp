// A task takes some of one group's rows, each a query of one head, and reads that group's pages in
// place. Blocks and pages start at fixed positions, and a key that a row does not see adds an exact
// zero, so no row's sums depend on the other rows.

#include <cmath>
#include <cstring>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/packing.h"
#include "tensor/host.h"

namespace bevatron::cpu {
namespace {

constexpr int64_t kPagedBlockKeys = 8 * kPageTokens;
constexpr int64_t kPagedScoreStride = kPagedBlockKeys + 16;
constexpr int64_t kPagedTaskRows = 48;
/// More rows than this make up for packing a page's keys, which changes no bit.
constexpr int64_t kMaxRowsOnPlainKeys = 8;

struct PagedTask {
  int64_t sequence, group, first_row, rows;
};

class PagedRows {
 public:
  PagedRows(Worker& worker, const PagedAttention& op, const PagedTask& task)
      : worker_(worker),
        op_(op),
        task_(task),
        members_(op.heads() / op.groups),
        key_size_(op.keys.cols()),
        value_size_(op.values.cols()),
        first_query_(*op.sequences.query_offsets.data<int32_t>(task.sequence)),
        first_position_(*op.sequences.lengths.data<int32_t>(task.sequence) + first_query_ -
                        *op.sequences.query_offsets.data<int32_t>(task.sequence + 1)),
        end_(position(task.rows - 1) + 1),
        queries_(worker.scratch(task.rows * key_size_)),
        scores_(worker.scratch(task.rows * kPagedScoreStride)),
        sums_(worker.scratch(task.rows * value_size_)),
        widened_(worker.scratch_for(op.keys, kPageTokens * key_size_)),
        states_(reinterpret_cast<AttentionState*>(worker.scratch(2 * task.rows))),
        packed_keys_(worker, {key_size_, kPageTokens}),
        packed_values_(worker, {kPageTokens, value_size_}) {}

  void run() {
    std::fill_n(sums_, task_.rows * value_size_, 0.0F);
    for (int64_t r = 0; r < task_.rows; ++r) {
      worker_.kernels.convert.widen(op_.query.dtype(),
                                    op_.query.address(query(r), head(r) * key_size_), 0,
                                    {1, key_size_}, {queries_ + r * key_size_, 0});
      states_[r] =
          op_.sinks ? AttentionState::with_sink(element(op_.sinks, head(r))) : AttentionState();
    }
    for (int64_t first = op_.first_seen(position(0)) & -kPageTokens; first < end_;) {
      const int64_t end = std::min(round_up(first + 1, kPagedBlockKeys), end_);
      for (int64_t key = first; key < end; key += kPageTokens) score(key, key - first);
      for (int64_t r = 0; r < task_.rows; ++r) weigh(r, first, end);
      for (int64_t key = first; key < end; key += kPageTokens) mix(key, key - first);
      first = end;
    }
    worker_.kernels.attention.finish(states_, 1, {task_.rows, value_size_}, {sums_, value_size_},
                                     scores_);
    for (int64_t r = 0; r < task_.rows; ++r)
      worker_.write(sums_ + r * value_size_, op_.out, query(r), head(r) * value_size_, value_size_);
  }

 private:
  int64_t query(int64_t r) const { return first_query_ + (task_.first_row + r) / members_; }
  int64_t position(int64_t r) const { return first_position_ + (task_.first_row + r) / members_; }
  int64_t head(int64_t r) const {
    return task_.group * members_ + (task_.first_row + r) % members_;
  }
  int64_t table_row(int64_t key) const {
    return page_row(op_.sequences.slot(task_.sequence, key), task_.group, op_.groups);
  }

  /// For the page that starts at `key`. Whole vectors are quicker, and the surplus is never read.
  void score(int64_t key, int64_t col) {
    const ProductKernels& kernels = worker_.kernels.product;
    const int64_t row = table_row(key);
    const int64_t keys = round_up(std::min(kPageTokens, end_ - key), kernels.lanes);
    Product product{.rows = task_.rows,
                    .cols = keys,
                    .depth = key_size_,
                    .a = Stripes::of({queries_, key_size_}),
                    .out = scores_ + col,
                    .out_stride = kPagedScoreStride};
    if (task_.rows > kMaxRowsOnPlainKeys) {
      product.b = packed_keys_.pack_transposed(op_.keys, row, 0, {keys, key_size_});
      return kernels.multiply(product);
    }
    UnpackedRows page = unpacked_rows(worker_, op_.keys, row, 0, {keys, key_size_}, widened_);
    page.lookahead = op_.values.address(row) - page.data;
    kernels.multiply_in_place(product, page);
  }

  /// Turns a row's scores for the keys from `first` to `end` into weights.
  void weigh(int64_t r, int64_t first, int64_t end) const {
    worker_.kernels.attention.weights(
        {.scores = {scores_ + r * kPagedScoreStride, 0},
         .rows = 1,
         .width = round_up(end - first, worker_.kernels.product.lanes),
         .first_seen = op_.first_seen(position(r)) - first,
         .end_seen = position(r) + 1 - first,
         .keys = end - first,
         .scale = static_cast<float>(op_.scale),
         .soft_cap = static_cast<float>(op_.soft_cap)},
        states_ + r, {sums_ + r * value_size_, 0}, value_size_);
  }

  void mix(int64_t key, int64_t col) {
    const Shape shape{std::min(kPageTokens, end_ - key), value_size_};
    worker_.kernels.product.multiply({.rows = task_.rows,
                                      .cols = value_size_,
                                      .depth = shape.rows,
                                      .a = Stripes::of({scores_ + col, kPagedScoreStride}),
                                      .b = values(table_row(key), shape),
                                      .out = sums_,
                                      .out_stride = value_size_,
                                      .addend = {sums_, value_size_}});
  }

  Panels values(int64_t row, Shape shape) {
    const ProductKernels& kernels = worker_.kernels.product;
    const Tensor& table = op_.values;
    const auto address = reinterpret_cast<uintptr_t>(table.address(row));
    const bool are_vectors = table.dtype() == DType::f32 && value_size_ % kernels.lanes == 0 &&
                             table.row_stride() % kernels.lanes == 0 &&
                             address % (kernels.lanes * sizeof(float)) == 0;
    if (!are_vectors) return packed_values_.pack(table, row, 0, shape);
    return {table.data<float>(row), kernels.panel_width, table.row_stride()};
  }

  Worker& worker_;
  const PagedAttention& op_;
  PagedTask task_;
  int64_t members_, key_size_, value_size_, first_query_, first_position_;
  int64_t end_;  ///< Of the keys that any row sees.
  float* queries_;
  float* scores_;
  float* sums_;
  float* widened_;
  AttentionState* states_;
  PanelBuffer packed_keys_;
  PanelBuffer packed_values_;
};

}  // namespace

void CpuBackend::compute(const StoreInPages& op) {
  require(op.rows.dtype() == op.table.dtype(), "store_in_pages: the types differ");
  const auto slots = op.slots.values<int32_t>();
  const int64_t groups = op.groups();
  const int64_t width = op.table.cols();
  team_.for_rows(op.rows.shape(), [&](Worker& /*worker*/, int64_t first, int64_t end) {
    for (int64_t token = first; token < end; ++token) {
      for (int64_t group = 0; group < groups; ++group) {
        std::memcpy(op.table.address(page_row(slots[token], group, groups)),
                    op.rows.address(token, group * width), width * size_of(op.rows.dtype()));
      }
    }
  });
}

void CpuBackend::compute(const PagedAttention& op) {
  const auto offsets = op.sequences.query_offsets.values<int32_t>();
  const int64_t cuts =
      ceil_div(team_.size(), std::max<int64_t>(op.sequences.count() * op.groups, 1));
  std::vector<PagedTask> tasks;
  for (int64_t sequence = 0; sequence < op.sequences.count(); ++sequence) {
    const int64_t rows = (offsets[sequence + 1] - offsets[sequence]) * (op.heads() / op.groups);
    const int64_t step = std::min(kPagedTaskRows, ceil_div(rows, cuts));
    for (int64_t group = 0; group < op.groups; ++group) {
      for (int64_t row = 0; row < rows; row += step)
        tasks.push_back({sequence, group, row, std::min(step, rows - row)});
    }
  }
  team_.for_tasks(std::ssize(tasks),
                  [&](Worker& worker, int64_t task) { PagedRows(worker, op, tasks[task]).run(); });
}

}  // namespace bevatron::cpu
