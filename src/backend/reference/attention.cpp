#include <algorithm>
#include <cmath>
#include <vector>

#include "backend/reference/elements.h"
#include "backend/reference/reference_backend.h"

namespace bevatron {

using namespace reference;

namespace {

/// One query of one head, with its weights over the keys that it sees.
struct Row {
  int64_t query, head, col, kv_col, first_key, keys;
  double log_sum;
  std::vector<double> probabilities;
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
  std::vector<double> scores(row.keys);
  for (int64_t j = 0; j < row.keys; ++j) {
    scores[j] = dot(op.query, query, row.col, op.key, row.first_key + j, row.kv_col, size) /
                std::sqrt(size);
  }
  const double max = *std::max_element(scores.begin(), scores.end());
  row.log_sum =
      max + std::log(sum_over(row.keys, [&](int64_t j) { return std::exp(scores[j] - max); }));
  const RandomKey stream = token_stream(op.dropout, query).with(op.first_head + head);
  for (int64_t j = 0; j < row.keys; ++j) {
    row.probabilities.push_back(std::exp(scores[j] - row.log_sum));
    row.dropout_factors.push_back(dropout_factor(op.dropout, stream, j));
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

}  // namespace

void ReferenceBackend::attention(const Attention& op) {
  for_each_row(op, [&](const Row& row) {
    set_element(op.log_sum, row.head, row.query, row.log_sum);
    for (int64_t c = 0; c < op.head_size; ++c) {
      set_element(op.out, row.query, row.col + c, sum_over(row.keys, [&](int64_t j) {
                    return row.probabilities[j] * row.dropout_factors[j] *
                           element(op.value, row.first_key + j, row.kv_col + c);
                  }));
    }
  });
}

void ReferenceBackend::attention_backward(const Attention& op, const AttentionGrads& grads) {
  const Tensor query = zeros(DType::f64, op.query.shape());
  const Tensor key = zeros(DType::f64, op.key.shape());
  const Tensor value = zeros(DType::f64, op.value.shape());
  const int64_t size = op.head_size;
  for_each_row(op, [&](const Row& row) {
    // The mean of the weights' gradients under the softmax is the output's dot its gradient.
    const double mean = dot(grads.out, row.query, row.col, op.out, row.query, row.col, size);
    for (int64_t j = 0; j < row.keys; ++j) {
      const int64_t at = row.first_key + j;
      const double weight_grad = row.dropout_factors[j] *
                                 dot(grads.out, row.query, row.col, op.value, at, row.kv_col, size);
      const double score_grad = row.probabilities[j] * (weight_grad - mean) / std::sqrt(size);
      const double weight = row.probabilities[j] * row.dropout_factors[j];
      for (int64_t c = 0; c < size; ++c) {
        add_to(query, row.query, row.col + c, score_grad * element(op.key, at, row.kv_col + c));
        add_to(key, at, row.kv_col + c, score_grad * element(op.query, row.query, row.col + c));
        add_to(value, at, row.kv_col + c, weight * element(grads.out, row.query, row.col + c));
      }
    }
  });
  copy(query, grads.query);
  copy(key, grads.key);
  copy(value, grads.value);
}

}  // namespace bevatron
