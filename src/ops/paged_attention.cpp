#include "ops/paged_attention.h"

#include <algorithm>
#include <cmath>

#include "base/numbers.h"
#include "ops/reference.h"
#include "ops/trial.h"

namespace bevatron {

using namespace reference;

namespace {

/// Calls visit(sequence, query, position).
void for_each_paged_query(const PagedSequences& sequences, const auto& visit) {
  for (int64_t s = 0; s < sequences.count(); ++s) {
    const int64_t end = index_at(sequences.query_offsets, s + 1);
    for (int64_t query = index_at(sequences.query_offsets, s); query < end; ++query)
      visit(s, query, index_at(sequences.lengths, s) - (end - query));
  }
}

void attend_to_pages(const PagedAttention& op, int64_t sequence, int64_t query, int64_t position,
                     int64_t head) {
  const int64_t size = op.keys.cols();
  std::vector<int64_t> rows;
  std::vector<double> scores;
  for (int64_t key = op.first_seen(position); key <= position; ++key) {
    const int64_t row = rows.emplace_back(
        page_row(op.sequences.slot(sequence, key), head / (op.heads() / op.groups), op.groups));
    const double product = sum_over(size, [&](int64_t c) {
      return element(op.query, query, head * size + c) * element(op.keys, row, c);
    });
    scores.push_back(soft_capped(op.scale * product, op.soft_cap));
  }
  if (op.sinks) scores.push_back(element(op.sinks, head));
  const double max = std::ranges::max(scores);
  for (double& score : scores) score = std::exp(score - max);
  const double total = sum_over(std::ssize(scores), [&](int64_t j) { return scores[j]; });
  const int64_t width = op.values.cols();
  define(op.out.slice_rows(query, 1).slice_cols(head * width, width), [&](int64_t, int64_t c) {
    return sum_over(std::ssize(rows),
                    [&](int64_t j) { return scores[j] / total * element(op.values, rows[j], c); });
  });
}

void check_store_in_pages(Trial& t) {
  for (const auto [groups, size] : {Shape{1, 1}, {3, 7}, {2, 64}}) {
    const std::vector<double> slots{70, 31, 32, 0, 95, 33};
    t.run(StoreInPages{t.matrix({std::ssize(slots), groups * size}), t.list(DType::i32, slots),
                       t.matrix({3 * groups * kPageTokens, size})});
  }
}

struct PagedSize {
  int64_t heads, groups, key_size, value_size;
  std::vector<double> query_offsets, lengths;
  int64_t window = 0;
  double soft_cap = 0;
  bool sinks = false;
};

void check_paged_attention(Trial& t) {
  const PagedSize sizes[] = {
      {2, 2, 64, 64, {0, 1, 2, 42}, {1, 290, 64}}, {6, 2, 5, 5, {0, 7, 40}, {7, 270}, 0, 3, true},
      {3, 1, 80, 80, {0, 1, 14}, {530, 260}, 17},  {1, 1, 3, 3, {0, 300}, {600}, 270, 0, true},
      {5, 1, 37, 32, {0, 1, 4}, {70, 33}},  // As in latent attention.
  };
  constexpr int64_t kPages = 23;
  for (const PagedSize& size : sizes) {
    const int64_t queries = std::lround(size.query_offsets.back());
    const Shape lists{std::ssize(size.lengths),
                      ceil_div(std::lround(std::ranges::max(size.lengths)), kPageTokens)};
    std::vector<double> pages(lists.count());
    for (int64_t i = 0; i < lists.count(); ++i)
      pages[i] = static_cast<double>((7 * i + 3) % kPages);
    // The CPU reads dense values in place.
    const Shape table{kPages * size.groups * kPageTokens, size.key_size};
    const Tensor keys = t.matrix(table, 2);
    t.run(PagedAttention{
        .query = t.matrix({queries, size.heads * size.key_size}, 2),
        .keys = keys,
        .values = size.value_size < size.key_size ? keys.slice_cols(0, size.value_size)
                                                  : t.dense(t.dtype, table, -1, 1),
        .groups = size.groups,
        .sequences = {t.list(DType::i32, size.query_offsets), t.list(DType::i32, size.lengths),
                      t.list(DType::i32, pages).reshape(lists)},
        .out = t.matrix({queries, size.heads * size.value_size}),
        .scale = 1 / std::sqrt(static_cast<double>(size.key_size)),
        .window = size.window,
        .soft_cap = size.soft_cap,
        .sinks = size.sinks ? t.dense(t.dtype, {size.heads}, 0, 6) : Tensor()});
  }
}

}  // namespace

void StoreInPages::reference() const {
  for (int64_t token = 0; token < rows.rows(); ++token) {
    for (int64_t group = 0; group < groups(); ++group) {
      define(table.slice_rows(page_row(index_at(slots, token), group, groups()), 1),
             [&](int64_t, int64_t c) { return element(rows, token, group * table.cols() + c); });
    }
  }
}

Check StoreInPages::check() { return {"store_in_pages", check_store_in_pages}; }

OpCost PagedAttention::cost() const {
  OpCost cost = pass_over("attention, paged", query, out);
  const auto width = static_cast<double>(keys.cols() + values.cols());
  for_each_paged_query(sequences, [&](int64_t s, int64_t row, int64_t position) {
    const auto seen = static_cast<double>(position + 1 - first_seen(position));
    const bool is_first = row == index_at(sequences.query_offsets, s);
    cost.flops += 2 * seen * width * static_cast<double>(heads());
    cost.bytes +=
        (is_first ? seen : 1) * width * static_cast<double>(groups * size_of(keys.dtype()));
  });
  cost.factors = query.dtype();
  cost.fused = true;
  return cost;
}

void PagedAttention::reference() const {
  for_each_paged_query(sequences, [&](int64_t sequence, int64_t row, int64_t position) {
    for (int64_t head = 0; head < heads(); ++head)
      attend_to_pages(*this, sequence, row, position, head);
  });
}

Check PagedAttention::check() { return {"paged_attention", check_paged_attention}; }

}  // namespace bevatron
