#pragma once

#include "ops/op.h"

namespace bevatron {

/// softmax(q k^T / sqrt(head_size)) v within each segment; the scores are never stored.
struct Attention {
  Tensor query;  ///< [queries, heads * head_size]
  Tensor key;    ///< [keys, groups * head_size]
  Tensor value;
  /// int32 [segments + 1]. A segment has at least one key, and if causal no fewer than queries.
  Tensor query_offsets;
  Tensor key_offsets;
  int64_t head_size = 0;
  /// A segment's last query sees all of its keys, and each query before it one fewer.
  bool causal = true;
  /// The stream of a query and head is key.with(token_key).with(first_head + head), indexed by the
  /// key's place in its segment.
  Dropout dropout;
  int64_t first_head = 0;
  Tensor out;
  Tensor log_sum;  ///< fp32 [heads, queries]: the softmax's log denominator, for the backward pass.

  int64_t heads() const { return query.cols() / head_size; }
  int64_t groups() const { return key.cols() / head_size; }

  auto operands() {
    return std::tie(query, key, value, query_offsets, key_offsets, dropout, out, log_sum);
  }
  auto indices() { return std::tie(query_offsets, key_offsets); }
  OpCost cost() const;
  void reference() const;
  static Check check();
};

struct AttentionGrads {
  Tensor out;  ///< Given; the others are written.
  Tensor query;
  Tensor key;
  Tensor value;

  auto operands() { return std::tie(out, query, key, value); }
};

struct AttentionBackward {
  Attention forward;  ///< With its results.
  AttentionGrads grads;

  auto operands() { return std::tie(forward, grads); }
  auto indices() { return forward.indices(); }
  OpCost cost() const;
  void reference() const;
};

}  // namespace bevatron
