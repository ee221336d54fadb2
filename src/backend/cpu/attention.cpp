// Flash-style attention on the product kernel: keys and values are packed a block at a time, scores
// exist only as small tiles, and tiles above the causal diagonal are never computed.

#include <cmath>
#include <limits>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/packing.h"

namespace bevatron::cpu {
namespace {

constexpr int64_t kForwardKeys = 512;
constexpr int64_t kForwardQueries = 1024;  // Per task.
constexpr int64_t kBackwardKeys = 256;
constexpr int64_t kBackwardQueries = 16 * kStripeRows;
// Tiles are a cache line wider than their keys, so that their columns spread over the cache's sets.
constexpr int64_t kTilePadding = 16;
// Key columns of a tile that share one range of queries in the backward pass.
constexpr int64_t kKeyBand = 4 * kStripeRows;

/// One head of one segment. Queries and keys are numbered within the segment.
struct Head {
  Head(const Attention& attention, int64_t segment, int64_t head)
      : op(attention),
        index(head),
        size(op.head_size),
        col(head * size),
        kv_col(head / (op.heads() / op.groups()) * size),
        first_query(*op.query_offsets.data<int32_t>(segment)),
        queries(*op.query_offsets.data<int32_t>(segment + 1) - first_query),
        first_key(*op.key_offsets.data<int32_t>(segment)),
        keys(*op.key_offsets.data<int32_t>(segment + 1) - first_key),
        scale(1 / std::sqrt(static_cast<float>(size))) {}

  /// How many of the `count` keys from `key` on the query sees.
  int64_t seen(int64_t query, int64_t key, int64_t count) const {
    return op.causal ? std::clamp<int64_t>(query + 1 + keys - queries - key, 0, count) : count;
  }
  int64_t first_query_seeing(int64_t key) const {
    return op.causal ? std::max<int64_t>(key - (keys - queries), 0) : 0;
  }
  RowDropout dropout(int64_t query, int64_t key) const {
    if (!op.dropout) return {};
    RowDropout row = dropout_of(op.dropout, first_query + query);
    row.key = row.key.with(op.first_head + index);
    row.first = key;
    return row;
  }
  float* log_sum() const { return op.log_sum.data<float>(index) + first_query; }

  const Attention& op;
  int64_t index, size, col, kv_col, first_query, queries, first_key, keys;
  float scale;
};

void scale_row(float* row, float factor, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) row[i] *= factor;
}

float* zeroed_scratch(Worker& worker, int64_t count) {
  float* values = worker.scratch(count);
  std::fill_n(values, count, 0.0F);
  return values;
}

/// out += scale * a b, for an `out` of contiguous rows.
void add_product(const Worker& worker, Stripes a, Panels b, int64_t depth, float* out, Shape shape,
                 float scale = 1) {
  worker.kernels.product.multiply({.rows = shape.rows,
                                   .cols = shape.cols,
                                   .depth = depth,
                                   .a = a,
                                   .b = b,
                                   .out = out,
                                   .out_stride = shape.cols,
                                   .addend = {out, shape.cols},
                                   .scale = scale});
}

/// tile = scale * rows . keys, for one stripe of queries.
void score_stripe(const Worker& worker, const Head& head, Block rows, Panels keys, Shape shape,
                  float* tile, int64_t stride, float scale) {
  worker.kernels.product.multiply({.rows = shape.rows,
                                   .cols = shape.cols,
                                   .depth = head.size,
                                   .a = Stripes::of(rows),
                                   .b = keys,
                                   .out = tile,
                                   .out_stride = stride,
                                   .scale = scale});
}

/// Asks for rows that lie pages apart, some time before they are read.
void prefetch_rows(const Tensor& tensor, int64_t row, int64_t col, Shape shape) {
  for (int64_t r = 0; r < shape.rows; ++r) {
    for (int64_t at = 0; at < shape.cols * size_of(tensor.dtype()); at += 64) {
      __builtin_prefetch(tensor.address(row + r, col) + at, 0, 2);
    }
  }
}

void attend(Worker& worker, const Head& head, int64_t begin, int64_t end) {
  const Attention& op = head.op;
  const int64_t size = head.size;
  const int64_t keys = head.seen(end - 1, 0, head.keys);
  const int64_t block_keys = std::min(kForwardKeys, keys);
  const int64_t stride = round_up(block_keys, 16) + kTilePadding;
  PanelBuffer key_buffer(worker, {size, block_keys});
  PanelBuffer value_buffer(worker, {block_keys, size});
  float* tile = worker.scratch(kStripeRows * stride);
  float* widened = worker.scratch_for(op.query, kStripeRows * size);
  float* sums = zeroed_scratch(worker, (end - begin) * size);
  auto* states = reinterpret_cast<SoftmaxState*>(worker.scratch(2 * (end - begin)));
  std::fill_n(states, end - begin, SoftmaxState{-std::numeric_limits<float>::infinity(), 0});

  for (int64_t key = 0; key < keys; key += block_keys) {
    const Shape block{std::min(block_keys, keys - key), size};
    const Panels k = key_buffer.pack_transposed(op.key, head.first_key + key, head.kv_col, block);
    const Panels v = value_buffer.pack(op.value, head.first_key + key, head.kv_col, block);
    for (int64_t query = std::max(begin, head.first_query_seeing(key)); query < end;
         query += kStripeRows) {
      const Shape stripe{std::min(kStripeRows, end - query), size};
      const int64_t width = head.seen(query + stripe.rows - 1, key, block.rows);
      const Block q = worker.read(op.query, head.first_query + query, head.col, stripe, widened);
      prefetch_rows(op.query, head.first_query + query + kStripeRows, head.col, stripe);
      score_stripe(worker, head, q, k, {stripe.rows, width}, tile, stride, head.scale);
      for (int64_t r = 0; r < stripe.rows; ++r) {
        const float shrink = worker.kernels.softmax.attention_weights(
            tile + r * stride, head.seen(query + r, key, block.rows), width,
            head.dropout(query + r, key), states[query + r - begin]);
        if (shrink != 1) scale_row(sums + (query + r - begin) * size, shrink, size);
      }
      add_product(worker, Stripes::of({tile, stride}), v, width, sums + (query - begin) * size,
                  stripe);
    }
  }
  for (int64_t query = begin; query < end; ++query) {
    const SoftmaxState state = states[query - begin];
    float* sum = sums + (query - begin) * size;
    scale_row(sum, 1 / state.sum, size);
    worker.write(sum, op.out, head.first_query + query, head.col, size);
    head.log_sum()[query] = state.max + std::log(state.sum);
  }
}

/// The backward pass of one head. It recomputes the probabilities from log_sum, a tile at a time.
class HeadBackward {
 public:
  HeadBackward(Worker& worker, const Head& head, const Tensor& out_grad)
      : worker_(worker),
        head_(head),
        block_keys_(std::min(kBackwardKeys, head.keys)),
        stride_(round_up(block_keys_, 16) + kTilePadding),
        query_(gather(head.op.query)),
        out_grad_(gather(out_grad)),
        out_dots_(worker.scratch(head.queries)),
        query_grad_(zeroed_scratch(worker, head.queries * head.size)),
        weights_(worker.scratch(kBackwardQueries * stride_)),
        score_grads_(worker.scratch(kBackwardQueries * stride_)),
        query_buffer_(worker, {kBackwardQueries, head.size}),
        out_grad_buffer_(worker, {kBackwardQueries, head.size}) {
    float* widened = worker.scratch(head.size);
    for (int64_t query = 0; query < head.queries; ++query) {
      const Shape row{1, head.size};
      prefetch_rows(head.op.out, head.first_query + query + kStripeRows, head.col, row);
      const Block out = worker.read(head.op.out, head.first_query + query, head.col, row, widened);
      worker.kernels.product.dot_rows(out_grad_.data<float>(query), out, 1, head.size,
                                      out_dots_ + query);
    }
  }

  /// Writes this head's columns of the three gradients, which all have a column block per head.
  void run(const AttentionGrads& grads) {
    const Attention& op = head_.op;
    const int64_t size = head_.size;
    PanelBuffer key_columns(worker_, {size, block_keys_});
    PanelBuffer value_columns(worker_, {size, block_keys_});
    PanelBuffer key_rows(worker_, {block_keys_, size});
    KeyBlock block{.key_grad = worker_.scratch(block_keys_ * size),
                   .value_grad = worker_.scratch(block_keys_ * size)};
    for (block.first = 0; block.first < head_.keys; block.first += block_keys_) {
      block.count = std::min(block_keys_, head_.keys - block.first);
      const int64_t row = head_.first_key + block.first;
      const Shape shape{block.count, size};
      block.key_rows = key_rows.pack(op.key, row, head_.kv_col, shape);
      block.key_columns = key_columns.pack_transposed(op.key, row, head_.kv_col, shape);
      block.value_columns = value_columns.pack_transposed(op.value, row, head_.kv_col, shape);
      std::fill_n(block.key_grad, shape.count(), 0.0F);
      std::fill_n(block.value_grad, shape.count(), 0.0F);
      for (int64_t query = head_.first_query_seeing(block.first); query < head_.queries;
           query += kBackwardQueries) {
        run_tile(block, query, std::min(kBackwardQueries, head_.queries - query));
      }
      scatter(block.key_grad, grads.key, row, block.count);
      scatter(block.value_grad, grads.value, row, block.count);
    }
    scatter(query_grad_, grads.query, head_.first_query, head_.queries);
  }

 private:
  struct KeyBlock {
    int64_t first, count;
    Panels key_rows, key_columns, value_columns;
    float* key_grad;
    float* value_grad;
  };

  /// The head's columns of `source` as contiguous fp32, since every key block reads them again.
  Tensor gather(const Tensor& source) {
    const Shape shape{head_.queries, head_.size};
    const Tensor rows(nullptr, worker_.scratch(shape.count()), DType::f32, shape);
    for (int64_t query = 0; query < shape.rows; ++query) {
      const int64_t row = head_.first_query + query;
      prefetch_rows(source, row + kStripeRows, head_.col, {1, shape.cols});
      const Block values =
          worker_.read(source, row, head_.col, {1, shape.cols}, rows.data<float>(query));
      worker_.write_row(values.data, rows, query);
    }
    return rows;
  }

  void scatter(const float* rows, const Tensor& target, int64_t first_row, int64_t count) const {
    for (int64_t r = 0; r < count; ++r) {
      prefetch_rows(target, first_row + r + kStripeRows, head_.col, {1, head_.size});
      worker_.write(rows + r * head_.size, target, first_row + r, head_.col, head_.size);
    }
  }

  void run_tile(const KeyBlock& block, int64_t first, int64_t rows) {
    const int64_t size = head_.size;
    const int64_t width = head_.seen(first + rows - 1, block.first, block.count);
    for (int64_t row = 0; row < rows; row += kStripeRows) {
      const int64_t query = first + row;
      const int64_t height = std::min(kStripeRows, rows - row);
      const Shape stripe{height, head_.seen(query + height - 1, block.first, block.count)};
      float* weights = weights_ + row * stride_;
      float* grads = score_grads_ + row * stride_;
      score_stripe(worker_, head_, {query_.data<float>(query), size}, block.key_columns, stripe,
                   weights, stride_, head_.scale);
      score_stripe(worker_, head_, {out_grad_.data<float>(query), size}, block.value_columns,
                   stripe, grads, stride_, 1);
      for (int64_t r = 0; r < height; ++r) {
        worker_.kernels.softmax.attention_gradient(
            weights + r * stride_, grads + r * stride_,
            head_.seen(query + r, block.first, block.count), width, head_.log_sum()[query + r],
            out_dots_[query + r], head_.dropout(query + r, block.first));
      }
      add_product(worker_, Stripes::of({grads, stride_}), block.key_rows, stripe.cols,
                  query_grad_ + query * size, {height, size}, head_.scale);
    }

    // target [keys, size] += scale * tile^T source [queries, size]
    const auto add_transposed = [&](const float* tile, Panels source, float* target, float scale) {
      for (int64_t key = 0; key < width; key += kKeyBand) {
        const int64_t skip =
            std::max<int64_t>(head_.first_query_seeing(block.first + key) - first, 0);
        add_product(worker_, Stripes::of_transposed({tile + skip * stride_ + key, stride_}),
                    skip_depth(worker_.kernels, source, skip), rows - skip, target + key * size,
                    {std::min(kKeyBand, width - key), size}, scale);
      }
    };
    add_transposed(weights_, out_grad_buffer_.pack(out_grad_, first, 0, {rows, size}),
                   block.value_grad, 1);
    add_transposed(score_grads_, query_buffer_.pack(query_, first, 0, {rows, size}), block.key_grad,
                   head_.scale);
  }

  Worker& worker_;
  const Head& head_;
  int64_t block_keys_;
  int64_t stride_;
  Tensor query_;
  Tensor out_grad_;
  float* out_dots_;
  float* query_grad_;
  float* weights_;
  float* score_grads_;
  PanelBuffer query_buffer_;
  PanelBuffer out_grad_buffer_;
};

/// Sums the column blocks of the heads of each group, in order.
void sum_groups(Team& team, const Tensor& per_head, const Tensor& per_group, int64_t size) {
  const int64_t group_width = per_head.cols() / per_group.cols() * size;
  team.for_rows(per_head.shape(), [&](Worker& worker, int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) {
      for (int64_t col = 0; col < per_group.cols(); col += size) {
        float* sum = per_head.data<float>(row) + col / size * group_width;
        for (int64_t at = size; at < group_width; at += size) worker.add(sum + at, sum, size);
        worker.write(sum, per_group, row, col, size);
      }
    }
  });
}

}  // namespace

void CpuBackend::attention(const Attention& op) {
  const int64_t heads = op.heads();
  const auto offsets = op.query_offsets.values<int32_t>();
  const int64_t segments = std::ssize(offsets) - 1;
  int64_t longest = 1;
  for (int64_t s = 0; s < segments; ++s) {
    longest = std::max<int64_t>(longest, offsets[s + 1] - offsets[s]);
  }
  // A query's result does not depend on the range that it is in, so ranges may suit the team.
  const int64_t ranges = std::max(ceil_div(longest, kForwardQueries),
                                  ceil_div(team_.size(), std::max<int64_t>(segments * heads, 1)));
  const int64_t range = round_up(ceil_div(longest, ranges), kStripeRows);
  team_.for_tasks(segments * heads * ranges, [&](Worker& worker, int64_t task) {
    const Head head(op, task / ranges / heads, task / ranges % heads);
    const int64_t begin = (ranges - 1 - task % ranges) * range;  // The costliest first.
    if (begin < head.queries) attend(worker, head, begin, std::min(begin + range, head.queries));
  });
}

void CpuBackend::attention_backward(const Attention& op, const AttentionGrads& grads) {
  const int64_t heads = op.heads();
  // Heads that share keys get gradients of their own first, so that each head can be a task.
  const bool grouped = op.groups() < heads;
  AttentionGrads per_head = grads;
  if (grouped) {
    per_head.key = empty(DType::f32, {op.key.rows(), op.query.cols()});
    per_head.value = empty_like(per_head.key);
  }
  team_.for_tasks((op.query_offsets.rows() - 1) * heads, [&](Worker& worker, int64_t task) {
    const Head head(op, task / heads, task % heads);
    HeadBackward(worker, head, grads.out).run(per_head);
  });
  if (grouped) {
    sum_groups(team_, per_head.key, grads.key, op.head_size);
    sum_groups(team_, per_head.value, grads.value, op.head_size);
  }
}

}  // namespace bevatron::cpu
