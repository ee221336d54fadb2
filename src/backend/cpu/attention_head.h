#pragma once

// Flash-style attention on the product kernel: keys and values are packed a block at a time, scores
// exist only as small tiles, and tiles above the causal diagonal are never computed.

#include <array>
#include <cmath>

#include "backend/cpu/cpu_backend.h"

namespace bevatron::cpu {

/// One head of one segment. Queries and keys are numbered within the segment.
struct AttentionHead {
  AttentionHead(Worker& thread, const Attention& attention, int64_t segment, int64_t head)
      : worker(thread),
        op(attention),
        index(head),
        size(op.head_size),
        col(head * size),
        kv_col(head / (op.heads() / op.groups()) * size),
        first_query(*op.query_offsets.data<int32_t>(segment)),
        queries(*op.query_offsets.data<int32_t>(segment + 1) - first_query),
        first_key(*op.key_offsets.data<int32_t>(segment)),
        keys(*op.key_offsets.data<int32_t>(segment + 1) - first_key),
        scale(1 / std::sqrt(static_cast<float>(size))) {}

  /// A cache line wider than its keys, so that a tile's columns spread over the cache's sets.
  static int64_t tile_stride(int64_t keys) { return round_up(keys, 16) + 16; }

  /// How many of the `count` keys from `key` on the query sees.
  int64_t seen(int64_t query, int64_t key, int64_t count) const {
    return op.causal ? std::clamp<int64_t>(query + 1 + keys - queries - key, 0, count) : count;
  }
  int64_t first_query_seeing(int64_t key) const {
    return op.causal ? std::max<int64_t>(key - (keys - queries), 0) : 0;
  }
  float* log_sums() const { return op.log_sum.data<float>(index) + first_query; }

  /// The stripe of `rows` queries against `count` keys. It is valid until the next call.
  ScoreStripe stripe(int64_t query, int64_t rows, int64_t key, int64_t count, float* tile,
                     int64_t stride) {
    for (int64_t r = 0; op.dropout && r < rows; ++r) {
      dropouts[r] = dropout_of(op.dropout, first_query + query + r);
      dropouts[r].key = dropouts[r].key.with(op.first_head + index);
      dropouts[r].first = key;
    }
    return {tile,
            stride,
            rows,
            seen(query + rows - 1, key, count),
            seen(query, key, count),
            op.dropout ? dropouts.data() : nullptr};
  }

  /// The stripe's part of factor * rows [.., size] columns [size, ..], written to `tile`.
  void score(const ScoreStripe& part, Block rows, Panels columns, float factor, float* tile) const {
    worker.kernels.product.multiply({.rows = part.rows,
                                     .cols = round_up(part.width, worker.kernels.product.lanes),
                                     .depth = size,
                                     .a = Stripes::of(rows),
                                     .b = columns,
                                     .out = tile,
                                     .out_stride = part.stride,
                                     .scale = factor});
  }

  /// out [rows, size] = factor * a b, plus what it held if `accumulate`.
  void combine(Stripes a, Panels b, int64_t rows, int64_t depth, float factor, float* out,
               bool accumulate) const {
    worker.kernels.product.multiply({.rows = rows,
                                     .cols = size,
                                     .depth = depth,
                                     .a = a,
                                     .b = b,
                                     .out = out,
                                     .out_stride = size,
                                     .addend = {accumulate ? out : nullptr, size},
                                     .scale = factor});
  }

  /// The head's columns of some rows of a per-query tensor, as contiguous fp32 in scratch.
  float* gather(const Tensor& source, int64_t query, int64_t rows) const {
    float* values = worker.scratch(rows * size);
    worker.kernels.convert.widen(source.dtype(), source.address(first_query + query, col),
                                 source.row_stride(), {rows, size}, values);
    return values;
  }

  Worker& worker;
  const Attention& op;
  int64_t index, size, col, kv_col, first_query, queries, first_key, keys;
  float scale;
  std::array<RowDropout, kStripeRows> dropouts;
};

}  // namespace bevatron::cpu
