#include "backend/cpu/attention_head.h"
#include "backend/cpu/packing.h"

namespace bevatron::cpu {
namespace {

constexpr int64_t kBackwardKeys = 256;
constexpr int64_t kTileQueries = 16 * kStripeRows;
// Key columns of a tile that share one range of queries.
constexpr int64_t kKeyBand = 2 * kStripeRows;

/// The backward pass of one head. It recomputes the probabilities from log_sum, a tile at a time.
class HeadBackward {
 public:
  HeadBackward(AttentionHead& head, const Tensor& out_grad)
      : worker_(head.worker),
        head_(head),
        size_(head.size),
        block_keys_(std::min(head.block_keys(kBackwardKeys), head.keys)),
        stride_(AttentionHead::tile_stride(block_keys_)),
        query_(prepare(head.op.query)),
        out_grad_(prepare(out_grad)),
        out_dots_(worker_.scratch(head.queries)),
        query_grad_(worker_.scratch(head.queries * size_)),
        weights_(worker_.scratch(std::min(kTileQueries, head.queries) * stride_)),
        score_grads_(worker_.scratch(std::min(kTileQueries, head.queries) * stride_)) {
    float* widened_out = worker_.scratch_for(head.op.out, kWidenedRows * size_);
    float* widened_grad = worker_.scratch_for(out_grad, kWidenedRows * size_);
    for (int64_t query = 0; query < head.queries; query += kWidenedRows) {
      const Shape part{std::min(kWidenedRows, head.queries - query), size_};
      const int64_t row = head.first_query + query;
      worker_.kernels.product.dot_pairs(worker_.read(out_grad, row, head.col, part, widened_grad),
                                        worker_.read(head.op.out, row, head.col, part, widened_out),
                                        part, out_dots_ + query);
    }
    std::fill_n(query_grad_, head.queries * size_, 0.0F);
  }

  /// A sink is a score whose value is zero.
  float sink_gradient() const {
    const float sink = head_.sink();
    double sum = 0;
    for (int64_t query = 0; query < head_.queries; ++query) {
      sum -= std::exp(sink - head_.log_sums()[query]) * out_dots_[query];
    }
    return static_cast<float>(sum);
  }

  /// Writes this head's columns of the three gradients, which all have a column block per head.
  void run(const AttentionGrads& grads) {
    const Attention& op = head_.op;
    PanelBuffer key_columns(worker_, {size_, block_keys_}, head_.form);
    PanelBuffer value_columns(worker_, {size_, block_keys_}, head_.form);
    PanelBuffer key_rows(worker_, {block_keys_, size_});
    KeyBlock block{.key_grad = worker_.scratch(block_keys_ * size_),
                   .value_grad = worker_.scratch(block_keys_ * size_)};
    for (block.first = 0; block.first < head_.keys; block.first += block_keys_) {
      block.count = std::min(block_keys_, head_.keys - block.first);
      const int64_t row = head_.first_key + block.first;
      const Shape shape{block.count, size_};
      block.key_rows = key_rows.pack(op.key, row, head_.kv_col, shape);
      block.key_columns = key_columns.pack_transposed(op.key, row, head_.kv_col, shape);
      block.value_columns = value_columns.pack_transposed(op.value, row, head_.kv_col, shape);
      std::fill_n(block.key_grad, shape.count(), 0.0F);
      std::fill_n(block.value_grad, shape.count(), 0.0F);
      const int64_t end = head_.end_of_queries_seeing(block.first + block.count - 1);
      for (int64_t query = head_.first_query_seeing(block.first); query < end;
           query += kTileQueries) {
        run_tile(block, query, std::min(kTileQueries, end - query));
      }
      worker_.write(block.key_grad, grads.key, row, head_.col, shape);
      worker_.write(block.value_grad, grads.value, row, head_.col, shape);
    }
    worker_.write(query_grad_, grads.query, head_.first_query, head_.col, {head_.queries, size_});
  }

 private:
  struct KeyBlock {
    int64_t first, count;
    Panels key_rows, key_columns, value_columns;
    float* key_grad;
    float* value_grad;
  };

  /// The head's [queries, size] part of a tensor, as either operand of a product.
  struct Operand {
    Block left;
    Panels right;

    Block from_row(int64_t query) const { return {left.row(query), left.stride}; }
  };

  Operand prepare(const Tensor& source) const {
    const Shape shape{head_.queries, size_};
    if (!head_.form.paired() && size_ == worker_.kernels.product.panel_width) {
      float* rows = head_.gather(source, 0, shape.rows);  // They are one panel already.
      return {{rows, size_}, {rows, 0}};
    }
    return {head_.left_operand(source, 0, shape.rows),
            PanelBuffer(worker_, shape).pack(source, head_.first_query, head_.col, shape)};
  }

  void run_tile(const KeyBlock& block, int64_t first, int64_t rows) {
    const int64_t width = head_.seen(first + rows - 1, block.first, block.count);
    for (int64_t row = 0; row < rows; row += kStripeRows) {
      const int64_t query = first + row;
      WindowStripe stripe = head_.stripe(query, std::min(kStripeRows, rows - row), block.first,
                                         block.count, weights_ + row * stride_, stride_);
      float* grads = score_grads_ + row * stride_ + stripe.skipped;
      const int64_t seen = stripe.width;
      head_.score(stripe, query_.from_row(query), block.key_columns);
      head_.multiply(stripe, out_grad_.from_row(query), block.value_columns, 1, grads);
      // Zeros go as far to either side as the bands below read.
      stripe.width = std::min(seen + kKeyBand, width - stripe.skipped);
      worker_.kernels.softmax.attention_gradient(stripe, grads, head_.log_sums() + query,
                                                 out_dots_ + query);
      for (int64_t r = 0; head_.op.window > 0 && r < stripe.rows; ++r) {
        const int64_t end = head_.behind(query + r, block.first);
        const int64_t start = std::clamp<int64_t>(end - kKeyBand, 0, stripe.skipped);
        for (float* tile : {weights_, score_grads_}) {
          std::fill_n(tile + (row + r) * stride_ + start, end - start, 0.0F);
        }
      }
      head_.combine(Stripes::of({grads, stride_}),
                    skip_depth(worker_.kernels, block.key_rows, stripe.skipped), stripe.rows, seen,
                    head_.scale, query_grad_ + query * size_);
    }

    // target [keys, size] += factor * tile^T source [queries, size]
    const auto add_transposed = [&](const float* tile, Panels source, float factor, float* target) {
      for (int64_t key = head_.behind(first, block.first); key < width; key += kKeyBand) {
        const int64_t band = std::min(kKeyBand, width - key);
        const int64_t query = std::max(head_.first_query_seeing(block.first + key), first);
        const int64_t end =
            std::min(head_.end_of_queries_seeing(block.first + key + band - 1), first + rows);
        head_.combine(Stripes::of_transposed({tile + (query - first) * stride_ + key, stride_}),
                      skip_depth(worker_.kernels, source, query), band, end - query, factor,
                      target + key * size_);
      }
    };
    add_transposed(weights_, out_grad_.right, 1, block.value_grad);
    add_transposed(score_grads_, query_.right, head_.scale, block.key_grad);
  }

  Worker& worker_;
  AttentionHead& head_;
  int64_t size_;
  int64_t block_keys_;
  int64_t stride_;
  Operand query_;
  Operand out_grad_;
  float* out_dots_;
  float* query_grad_;
  float* weights_;
  float* score_grads_;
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

void CpuBackend::compute(const AttentionBackward& backward) {
  const Attention& op = backward.forward;
  const AttentionGrads& grads = backward.grads;
  const int64_t heads = op.heads();
  // Heads that share keys get gradients of their own first, so that each head can be a task.
  const bool grouped = op.groups() < heads;
  AttentionGrads per_head = grads;
  if (grouped) {
    per_head.key = empty(DType::f32, {op.key.rows(), op.query.cols()});
    per_head.value = empty_like(per_head.key);
  }
  const int64_t segments = op.query_offsets.rows() - 1;
  const Tensor sink_grads = grads.sinks.sum ? empty(DType::f32, {segments, heads}) : Tensor();
  team_.for_tasks(segments * heads, [&](Worker& worker, int64_t task) {
    AttentionHead head(worker, op, task / heads, task % heads,
                       OperandForm(worker.kernels, op.query, op.key, op.value, grads.out));
    HeadBackward pass(head, grads.out);
    pass.run(per_head);
    if (sink_grads) sink_grads.data<float>()[task] = pass.sink_gradient();
  });
  sum_partials(sink_grads, grads.sinks);
  if (grouped) {
    sum_groups(team_, per_head.key, grads.key, op.head_size);
    sum_groups(team_, per_head.value, grads.value, op.head_size);
  }
}

}  // namespace bevatron::cpu
