// Generation's caches. Attention gathers the keys that it sees, and is then the usual op.

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/kernels/kernel.h"

namespace bevatron::cuda {

void CudaBackend::compute(const StoreInPages& op) {
  launch(kernels::StoreInPages{op.rows.slice_cols(0, op.table.cols()), array_of<int32_t>(op.slots),
                               op.groups(), op.table});
}

void CudaBackend::compute(const PagedAttention& op) {
  // Sequences that share pages each get a copy, so only so many keys are gathered at a time.
  constexpr int64_t kGatheredKeys = int64_t{1} << 16;
  const PagedSequences known{uploaded_values(op.sequences.query_offsets),
                             uploaded_values(op.sequences.lengths),
                             uploaded_values(op.sequences.pages)};
  const auto offsets = known.query_offsets.values<int32_t>();
  const int64_t size = op.keys.cols();
  const int64_t width = op.values.cols();
  const auto list = [&](const std::vector<int32_t>& values) {
    return upload(Tensor::borrow(std::span(values)));
  };
  for (int64_t s = 0; s < known.count();) {
    const int32_t first_query = offsets[s];
    std::vector<int32_t> rows;
    std::vector<int32_t> query_offsets{0};
    std::vector<int32_t> key_offsets{0};
    for (; s < known.count() && key_offsets.back() < kGatheredKeys; ++s) {
      const int64_t length = *known.lengths.data<int32_t>(s);
      const int64_t first_key = op.first_seen(length - (offsets[s + 1] - offsets[s]));
      for (int64_t key = first_key; key < length; ++key) {
        for (int64_t group = 0; group < op.groups; ++group)
          rows.push_back(static_cast<int32_t>(page_row(known.slot(s, key), group, op.groups)));
      }
      query_offsets.push_back(offsets[s + 1] - first_query);
      key_offsets.push_back(static_cast<int32_t>(std::ssize(rows) / op.groups));
    }
    const Tensor ids = list(rows);
    const auto gathered = [&](const Tensor& table) {
      const Shape shape{ids.rows(), size};
      const Tensor all =
          table.cols() < size ? zeros(table.dtype(), shape) : empty(table.dtype(), shape);
      const RowLookup lookup{table, ids};
      compute(GatherRows{lookup, all.slice_cols(0, table.cols())});
      return all.reshape({key_offsets.back(), op.groups * size});
    };
    const Tensor query = op.query.slice_rows(first_query, query_offsets.back());
    const Tensor out = op.out.slice_rows(first_query, query.rows());
    const Attention plain{.query = query,
                          .key = gathered(op.keys),
                          .value = gathered(op.values),
                          .query_offsets = list(query_offsets),
                          .key_offsets = list(key_offsets),
                          .head_size = size,
                          .out = width < size ? empty_like(query) : out,
                          .log_sum = empty(DType::f32, {op.heads(), query.rows()}),
                          .window = op.window,
                          .scale = op.scale,
                          .soft_cap = op.soft_cap,
                          .sinks = op.sinks};
    compute(plain);
    if (width == size) continue;
    const Tensor narrow = empty_like(out);
    const int64_t heads = query.rows() * op.heads();
    compute(Copy{plain.out.reshape({heads, size}).slice_cols(0, width),
                 narrow.reshape({heads, width})});
    compute(Copy{narrow, out});
  }
}

}  // namespace bevatron::cuda
