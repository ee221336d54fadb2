#include "ops/attention.h"

#include <algorithm>
#include <cmath>

#include "ops/reference.h"
#include "ops/trial.h"

namespace bevatron {

using namespace reference;

namespace {

/// One query of one head, with its weights over the keys that it sees.
struct Row {
  int64_t query, head, col, kv_col, first_key, keys;
  double log_sum;
  std::vector<double> probabilities;
  std::vector<double> slopes;  ///< Of each score, by its dot product.
  std::vector<double> dropout_factors;
};

double dot(const Tensor& a, int64_t a_row, int64_t a_col, const Tensor& b, int64_t b_row,
           int64_t b_col, int64_t size) {
  return sum_over(
      size, [&](int64_t c) { return element(a, a_row, a_col + c) * element(b, b_row, b_col + c); });
}

Row weigh_keys(const Attention& op, int64_t segment, int64_t query, int64_t head) {
  const int64_t size = op.head_size;
  Row row{query, head, head * size, head / (op.heads() / op.groups()) * size,
          index_at(op.key_offsets, segment)};
  const int64_t later_queries = index_at(op.query_offsets, segment + 1) - 1 - query;
  row.keys =
      index_at(op.key_offsets, segment + 1) - row.first_key - (op.causal ? later_queries : 0);
  const int64_t behind_window = op.window > 0 ? std::max<int64_t>(row.keys - op.window, 0) : 0;
  row.first_key += behind_window;
  row.keys -= behind_window;
  std::vector<double> scores;
  for (int64_t j = 0; j < row.keys; ++j) {
    const double scaled = op.score_scale() * dot(op.query, query, row.col, op.key,
                                                 row.first_key + j, row.kv_col, size);
    scores.push_back(soft_capped(scaled, op.soft_cap));
    row.slopes.push_back(op.score_scale() * soft_cap_slope(scaled, op.soft_cap));
  }
  if (op.sinks) scores.push_back(element(op.sinks, head));
  const double max = *std::max_element(scores.begin(), scores.end());
  row.log_sum = max + std::log(sum_over(std::ssize(scores),
                                        [&](int64_t j) { return std::exp(scores[j] - max); }));
  const RandomKey stream = token_stream(op.dropout, query).with(op.first_head + head);
  const int64_t place = behind_window + (op.key_places ? index_at(op.key_places, segment) : 0);
  for (int64_t j = 0; j < row.keys; ++j) {
    row.probabilities.push_back(std::exp(scores[j] - row.log_sum));
    row.dropout_factors.push_back(dropout_factor(op.dropout, stream, place + j));
  }
  return row;
}

template <class Visit>
void for_each_row(const Attention& op, const Visit& visit) {
  for (int64_t segment = 0; segment + 1 < op.query_offsets.rows(); ++segment) {
    const int64_t end = index_at(op.query_offsets, segment + 1);
    for (int64_t query = index_at(op.query_offsets, segment); query < end; ++query) {
      for (int64_t head = 0; head < op.heads(); ++head) visit(weigh_keys(op, segment, query, head));
    }
  }
}

Tensor zero_doubles(Shape shape) {
  Tensor zeros = Tensor::on_host(DType::f64, shape);
  Fill{zeros, 0}.reference();
  return zeros;
}

/// What the mask leaves of the segments.
struct Visible {
  double pairs = 0;  ///< Of a query and a key, as an area.
  double unread_keys = 0;
};

Visible visible_part(const Attention& op) {
  Visible visible;
  for (int64_t s = 0; s + 1 < op.query_offsets.rows(); ++s) {
    const auto length = [s](const Tensor& offsets) {
      return static_cast<double>(index_at(offsets, s + 1) - index_at(offsets, s));
    };
    const double rows = length(op.query_offsets);
    const double keys = length(op.key_offsets);
    visible.pairs += rows * (keys - (op.causal ? rows / 2 : 0));
    if (op.window == 0) continue;
    const double behind_last = std::max(keys - static_cast<double>(op.window), 0.0);
    const double behind_all = std::max(behind_last - rows, 0.0);
    visible.pairs -= (behind_last * behind_last - behind_all * behind_all) / 2;
    visible.unread_keys += behind_all;
  }
  return visible;
}

/// The backward pass reads the rounded output, in which two backends may break a tie differently.
double output_rounding(DType dtype) { return last_place(dtype) / 2; }

struct AttentionSize {
  int64_t heads, groups, head_size;
  std::vector<double> query_offsets, key_offsets;
  bool causal;
  double dropout;
  int64_t window = 0;
  std::optional<double> scale;
  double soft_cap = 0;
  bool sinks = false;
  std::vector<double> key_places;
};

void check_attention(Trial& t) {
  const AttentionSize sizes[] = {
      {2, 2, 64, {0, 64, 65, 100}, {0, 64, 65, 100}, true, 0},
      {6, 2, 5, {0, 7, 40}, {0, 7, 40}, true, 0.2},
      {1, 1, 3, {0, 1031}, {0, 1031}, true, 0.1},
      {2, 1, 80, {0, 1, 14}, {0, 530, 560}, true, 0},
      {2, 2, 18, {0, 3, 3, 113}, {0, 270, 275, 284}, false, 0.5},
      // Windows: over several blocks of keys, within a stripe, wider than a segment, and on a
      // cache.
      {1, 1, 3, {0, 1100}, {0, 1100}, true, 0.1, 300},
      {4, 2, 6, {0, 290, 291, 330}, {0, 290, 291, 330}, true, 0.3, 1, 0.3, 0, true},
      {2, 1, 96, {0, 70, 75}, {0, 70, 75}, true, 0, 17, 0.05, 2},
      {2, 1, 256, {0, 1, 14}, {0, 600, 750}, true, 0.1, 131, {}, 50, true},
      {3, 3, 18, {0, 3, 3, 40}, {0, 270, 275, 284}, false, 0.5, 0, 0.5, 5, true},
      // Parts of longer segments, at head sizes that keep cuDNN and its own dropout away.
      {4, 2, 6, {0, 9, 50}, {0, 10, 300}, false, 0.3, 0, {}, 0, false, {1001, 7}},
      {2, 2, 18, {0, 20, 33}, {0, 150, 163}, true, 0.2, 90, {}, 0, false, {3, 70001}},
  };
  for (const AttentionSize& size : sizes) {
    const Shape queries{std::lround(size.query_offsets.back()), size.heads * size.head_size};
    const Shape keys{std::lround(size.key_offsets.back()), size.groups * size.head_size};
    const Attention op{
        .query = t.matrix(queries, 3),
        .key = t.matrix(keys, 3),
        .value = t.matrix(keys),
        .query_offsets = t.list(DType::i32, size.query_offsets),
        .key_offsets = t.list(DType::i32, size.key_offsets),
        .head_size = size.head_size,
        .causal = size.causal,
        .dropout = t.dropout(size.dropout, queries.rows),
        .first_head = 3,
        .out = t.matrix(queries),
        .log_sum = t.dense(DType::f32, {size.heads, queries.rows}, 0, 1),
        .window = size.window,
        .scale = size.scale,
        .soft_cap = size.soft_cap,
        .sinks = size.sinks ? t.dense(t.dtype, {size.heads}, 0, 6) : Tensor(),
        .key_places = size.key_places.empty() ? Tensor() : t.list(DType::i32, size.key_places)};
    t.run(op);
    const GradientSink sinks{size.sinks ? t.dense(DType::f32, {size.heads}, -1, 1) : Tensor(),
                             size.causal};
    t.run(AttentionBackward{
        op, {t.matrix(queries), t.matrix(queries), t.matrix(keys), t.matrix(keys), sinks}});
  }
}

void check_merge(Trial& t) {
  // At a range of 200, one side's share often rounds to nothing.
  for (const auto& [queries, heads, head_size, range] :
       {std::tuple{1, 1, 1, 1.0}, {70, 3, 5, 4.0}, {33, 4, 64, 200.0}, {9, 2, 264, 2.0}}) {
    const Shape shape{queries, heads * head_size};
    t.run(MergeAttention{t.matrix(shape), t.matrix(DType::f32, {heads, queries}, range),
                         t.matrix(DType::f32, shape),
                         t.matrix(DType::f32, {heads, queries}, range)});
  }
}

}  // namespace

OpCost Attention::cost() const {
  const Visible visible = visible_part(*this);
  OpCost cost = pass_over("attention", query, key, value, out);
  cost.bytes -= 2 * visible.unread_keys * static_cast<double>(key.cols() * size_of(key.dtype()));
  cost.flops = 4 * visible.pairs * static_cast<double>(query.cols());
  cost.factors = query.dtype();
  cost.fused = true;
  return cost;
}

OpCost AttentionBackward::cost() const {
  OpCost cost = forward.cost();
  cost.label = "attention, backward";
  cost.bytes += pass_over({}, grads.out, grads.query, grads.key, grads.value).bytes;
  cost.flops *= 2;  // Computing the scores again is a backend's choice, and is not counted.
  // Where heads share keys, each has fp32 gradients of its own for keys and values.
  if (forward.groups() < forward.heads()) {
    cost.scratch_bytes = 2 * forward.key.rows() * forward.query.cols() * size_of(DType::f32);
  }
  return cost;
}

void Attention::reference() const {
  for_each_row(*this, [&](const Row& row) {
    set_element(log_sum, row.head, row.query, row.log_sum);
    for (int64_t c = 0; c < head_size; ++c) {
      set_element(out, row.query, row.col + c, sum_over(row.keys, [&](int64_t j) {
                    return row.probabilities[j] * row.dropout_factors[j] *
                           element(value, row.first_key + j, row.kv_col + c);
                  }));
    }
  });
}

void AttentionBackward::reference() const {
  const Attention& op = forward;
  const Tensor query = zero_doubles(op.query.shape());
  const Tensor key = zero_doubles(op.key.shape());
  const Tensor value = zero_doubles(op.value.shape());
  const Tensor sinks = zero_doubles({op.heads()});
  const int64_t size = op.head_size;
  for_each_row(op, [&](const Row& row) {
    // The mean of the weights' gradients under the softmax is the output's dot its gradient.
    const double mean = dot(grads.out, row.query, row.col, op.out, row.query, row.col, size);
    if (op.sinks)
      add_to(sinks, row.head, 0, -std::exp(element(op.sinks, row.head) - row.log_sum) * mean);
    for (int64_t j = 0; j < row.keys; ++j) {
      const int64_t at = row.first_key + j;
      const double weight_grad = row.dropout_factors[j] *
                                 dot(grads.out, row.query, row.col, op.value, at, row.kv_col, size);
      const double score_grad = row.probabilities[j] * (weight_grad - mean) * row.slopes[j];
      const double weight = row.probabilities[j] * row.dropout_factors[j];
      for (int64_t c = 0; c < size; ++c) {
        add_to(query, row.query, row.col + c, score_grad * element(op.key, at, row.kv_col + c));
        add_to(key, at, row.kv_col + c, score_grad * element(op.query, row.query, row.col + c));
        add_to(value, at, row.kv_col + c, weight * element(grads.out, row.query, row.col + c));
      }
    }
  });
  copy_on_host(query, grads.query);
  copy_on_host(key, grads.key);
  copy_on_host(value, grads.value);
  sum_into(grads.sinks, 1, [&](int64_t, int64_t head) { return element(sinks, head); });
}

void MergeAttention::reference() const {
  for (int64_t head = 0; head < heads(); ++head) {
    for (int64_t query = 0; query < out.rows(); ++query) {
      const double before = element(log_sum, head, query);
      const double added = element(part_log_sum, head, query);
      const double max = std::max(before, added);
      const double after = max + std::log(std::exp(before - max) + std::exp(added - max));
      set_element(log_sum, head, query, after);
      for (int64_t c = head * head_size(); c < (head + 1) * head_size(); ++c) {
        set_element(out, query, c,
                    std::exp(before - after) * element(out, query, c) +
                        std::exp(added - after) * element(part, query, c));
      }
    }
  }
}

Check MergeAttention::check() { return {"merge_attention", check_merge}; }

Check Attention::check() {
  return {.op = "attention",
          .run = check_attention,
          .inner_rounding = output_rounding,
          .has_attention_weights = true};
}

}  // namespace bevatron
