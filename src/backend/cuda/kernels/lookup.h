#pragma once

#include "backend/cuda/kernels/access.h"

namespace bevatron::cuda::kernels {

struct GatherRows {
  View table;
  const int32_t* ids;
  int64_t first_id;
  View out;

  Extent extent() const { return out.extent(); }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t token, int64_t chunk) const {
    const int64_t row = ids[token] - first_id;
    const int64_t col = chunk * kChunk;
    const bool held = row >= 0 && row < table.rows;
    Access::store(out, token, col, held ? Access::load(table, row, col) : Chunk{});
  }
};

/// `rows` are the first group's columns.
struct StoreInPages {
  View rows;
  const int32_t* slots;
  int64_t groups;
  View table;

  Extent extent() const { return {rows.rows * groups, chunks_in(rows.cols)}; }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t index, int64_t chunk) const {
    const int64_t token = index / groups;
    const int64_t group = index % groups;
    const int64_t slot = slots[token];
    const int64_t row = (slot / kPageTokens * groups + group) * kPageTokens + slot % kPageTokens;
    const int64_t col = chunk * kChunk;
    Access::store(table, row, col, Access::load(rows.moved(group), token, col));
  }
};

/// The tokens come sorted into runs with one id, so a row of the table has one writer and the order
/// of its sum is fixed.
struct ScatterAddRows {
  View rows;
  View table;
  int64_t runs;
  const int32_t* table_rows;  ///< [runs]
  const int32_t* run_starts;  ///< [runs + 1], places in `tokens`.
  const int32_t* tokens;

  Extent extent() const { return {runs, chunks_in(rows.cols)}; }
  DType packing() const { return packing_of({rows}); }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t run, int64_t chunk) const {
    const int64_t col = chunk * kChunk;
    Chunk sum = General::load(table, table_rows[run], col);
    const int32_t end = run_starts[run + 1];
    BEVATRON_UNROLL_BY_4
    for (int32_t i = run_starts[run]; i < end; ++i) sum = sum + Access::load(rows, tokens[i], col);
    General::store(table, table_rows[run], col, sum);
  }
};

}  // namespace bevatron::cuda::kernels
