// One head's backward pass, which recomputes the probabilities from log_sum a tile at a time.

#include "backend/cpu/attention_head.h"

namespace bevatron::cpu {
namespace {

constexpr int64_t kTileWords = 16 * kStripeRows;  // The depth that a tile's queries give a product.
// Key columns of a tile that share one range of queries.
constexpr int64_t kKeyBand = 2 * kStripeRows;

/// A head's rows of a tensor, as the operands of dot products and of weighted sums.
struct GatheredRows {
  GatheredRows(const HeadTask& task, int64_t rows)
      : along(task.tile({rows, task.form.words(task.head.size)})),
        down(task.form.paired() ? task.tile({task.form.words(rows), task.head.size}) : along) {}

  Tile along;
  Tile down;
};

class HeadBackward {
 public:
  HeadBackward(HeadTask& task, const AttentionGrads& grads, const float* out_dots, Span keys)
      : task_(task),
        head_(task.head),
        grads_(grads),
        out_dots_(out_dots),
        keys_(keys),
        queries_(head_.queries_seeing(keys)),
        tile_queries_(kTileWords * task.form.per_word()),
        block_keys_(keys_per_backward_block(head_.size)),
        is_one_block_(keys.size() <= block_keys_),
        gathered_{queries_.first, queries_.first},
        query_(task, is_one_block_ ? tile_queries_ : queries_.size()),
        out_grad_(task, is_one_block_ ? tile_queries_ : queries_.size()),
        weights_(make_tile()),
        score_grads_(make_tile()) {}

  void run(Tile query_grad) {
    Worker& worker = task_.worker;
    const Attention& op = task_.op;
    const int64_t most_keys = std::min(block_keys_, keys_.size());
    PanelBuffer key_columns(worker, {head_.size, most_keys}, task_.form);
    PanelBuffer value_columns(worker, {head_.size, most_keys}, task_.form);
    KeyBlock block{.keys = {0, keys_.first}};
    block.key_rows = task_.tile({task_.form.words(most_keys), head_.size});
    for (Span& keys = block.keys; keys.end < keys_.end;) {
      keys = {keys.end, std::min(keys.end + block_keys_, keys_.end)};
      const int64_t row = head_.first_key + keys.first;
      const Shape shape{keys.size(), head_.size};
      task_.gather_down(op.key, row, head_.kv_col, shape.rows, block.key_rows);
      block.key_columns = key_columns.pack_transposed(op.key, row, head_.kv_col, shape);
      block.value_columns = value_columns.pack_transposed(op.value, row, head_.kv_col, shape);
      worker.reusing_scratch([&] {
        block.key_grad = task_.sums(shape.rows);
        block.value_grad = task_.sums(shape.rows);
        const Span seeing = head_.queries_seeing(block.keys);
        for (int64_t query = seeing.first; query < seeing.end; query += tile_queries_) {
          const Span queries{query, std::min(query + tile_queries_, seeing.end)};
          gather(queries.end);
          if (queries.end == seeing.end) expect_next(block.keys);
          run_tile(block, queries, query_grad.from(query - queries_.first));
        }
        worker.write(block.key_grad, grads_.key, row, head_.col, shape);
        worker.write(block.value_grad, grads_.value, row, head_.col, shape);
      });
    }
  }

 private:
  struct KeyBlock {
    Span keys;
    Tile key_rows;
    Panels key_columns, value_columns;
    Tile key_grad, value_grad;
  };

  /// A matrix [queries, keys], which is computed in floats a stripe at a time.
  struct ScoreTile {
    Tile operand;
    Tile floats;  ///< For one stripe, unless they are the operand.

    Tile stripe(int64_t row) const { return floats.data != nullptr ? floats : operand.from(row); }
  };

  ScoreTile make_tile() const {
    const int64_t keys = std::min(block_keys_, keys_.size());
    return {task_.tile({std::min(kTileWords, queries_.size()), keys}),
            task_.form.paired() ? task_.tile({0, keys}) : Tile()};
  }

  /// Queries are gathered as they are first needed, so that the next arrive during the products.
  void gather(int64_t end) {
    if (end <= gathered_.end) return;
    if (is_one_block_) gathered_.first = gathered_.end;
    const int64_t row = head_.first_query + gathered_.end;
    const int64_t at = gathered_.size();
    const int64_t rows = end - gathered_.end;
    gathered_.end = end;
    const auto gather_rows = [&](const Tensor& source, const GatheredRows& to) {
      task_.gather_along(source, row, head_.col, rows, to.along.from(at));
      if (task_.form.paired())
        task_.gather_down(source, row, head_.col, rows, to.down.from(at / 2));
      task_.upcoming.add(source, row + rows, head_.col,
                         {std::min(tile_queries_, queries_.end - end), head_.size});
    };
    gather_rows(task_.op.query, query_);
    gather_rows(grads_.out, out_grad_);
  }

  void expect_next(Span block) {
    const Shape next{std::min(block_keys_, keys_.end - block.end), head_.size};
    for (const Tensor* tensor : {&task_.op.value, &task_.op.key})
      task_.upcoming.add(*tensor, head_.first_key + block.end, head_.kv_col, next);
    for (const Tensor* tensor : {&grads_.value, &grads_.key})
      task_.upcoming.add(*tensor, head_.first_key + block.first, head_.col,
                         {block.size(), head_.size});
  }

  void run_tile(const KeyBlock& block, Span queries, Tile query_grad) {
    const AttentionKernels& kernels = task_.worker.kernels.attention;
    const float* log_sums = task_.op.log_sum.data<float>(head_.index) + head_.first_query;
    for (int64_t query = queries.first; query < queries.end; query += kStripeRows) {
      const int64_t row = query - queries.first;
      const int64_t at = query - gathered_.first;
      const BlockStripe stripe = task_.stripe(query, block.keys, weights_.stripe(row));
      const Tile grads = score_grads_.stripe(row).from(0, stripe.skipped);
      task_.multiply(stripe, query_.along.from(at), block.key_columns, stripe.scores.data);
      task_.multiply(stripe, out_grad_.along.from(at), block.value_columns, grads.data);
      kernels.gradient(stripe, grads.data, log_sums + query, out_dots_ + query);
      task_.combine(stripe, grads, block.key_rows, query_grad.from(row), !is_one_block_);
      for (const ScoreTile* tile : {&weights_, &score_grads_}) {
        const Span used = clear_margins(stripe, block.keys, tile->stripe(row));
        if (!task_.form.paired()) continue;
        kernels.pair_down(tile->floats.from(0, used.first), {stripe.rows, used.size()},
                          tile->operand.from(row / 2, used.first));
      }
    }
    add_transposed(block.keys, queries, weights_.operand, out_grad_.down, block.value_grad);
    add_transposed(block.keys, queries, score_grads_.operand, query_.down, block.key_grad);
  }

  /// Zeroes a band's width to either side of the stripe, and returns the columns that then count.
  static Span clear_margins(const BlockStripe& stripe, Span block, Tile rows) {
    const Span filled{stripe.skipped, stripe.skipped + stripe.width};
    const Span used{std::max<int64_t>(filled.first - kLineFloats, 0),
                    std::min(filled.end + kLineFloats, round_up(block.size(), kLineFloats))};
    for (int64_t r = 0; used.size() > filled.size() && r < kStripeRows; ++r) {
      std::fill(rows.row(r) + used.first, rows.row(r) + filled.first, 0.0F);
      std::fill(rows.row(r) + filled.end, rows.row(r) + used.end, 0.0F);
    }
    return used;
  }

  /// target [keys, size] += tile^T source [queries, size]
  void add_transposed(Span block, Span queries, Block tile, Block source, Tile target) {
    const OperandForm form = task_.form;
    for (int64_t key = block.first; key < block.end; key += kKeyBand) {
      const int64_t band = std::min(kKeyBand, block.end - key);
      const Span seeing = head_.queries_seeing({key, key + band});
      const int64_t first = std::max(seeing.first, queries.first);
      const int64_t end = std::min(seeing.end, queries.end);
      if (first >= end) continue;
      task_.combine(
          band, end - first,
          Stripes::of_transposed(tile.from(form.words(first - queries.first), key - block.first)),
          source.from(form.words(first - gathered_.first)), target.from(key - block.first), true);
    }
  }

  HeadTask& task_;
  const AttentionHead& head_;
  const AttentionGrads& grads_;
  const float* out_dots_;
  Span keys_;
  Span queries_;  ///< Those that see any of the keys.
  int64_t tile_queries_;
  int64_t block_keys_;
  bool is_one_block_;
  Span gathered_;  ///< The queries in the next two. One block needs them only a tile at a time.
  GatheredRows query_;
  GatheredRows out_grad_;
  ScoreTile weights_;
  ScoreTile score_grads_;
};

}  // namespace

void run_backward(HeadTask& task, const AttentionGrads& grads, const float* out_dots, Span keys,
                  Tile query_grad) {
  HeadBackward(task, grads, out_dots, keys).run(query_grad);
}

}  // namespace bevatron::cpu
