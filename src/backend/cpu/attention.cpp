#include <cmath>

#include "backend/cpu/attention_head.h"
#include "backend/cpu/cpu_backend.h"
#include "tensor/host.h"

namespace bevatron::cpu {
namespace {

// The queries of a task: few enough for the cache, and enough to make up for packing the keys.
constexpr int64_t kMaxTaskQueries = 171 * kStripeRows;
constexpr int64_t kMinTaskQueries = 8 * kStripeRows;

void attend(HeadTask& task, Span queries) {
  Worker& worker = task.worker;
  const Attention& op = task.op;
  const AttentionHead& head = task.head;
  const Span keys = head.keys_seen_by(queries);
  const int64_t block_keys = keys_per_block(kMaxBlockKeys, head.size);
  const int64_t most_keys = std::min(block_keys, keys.end);
  const Shape shape{queries.size(), head.size};
  const int64_t first_row = head.first_query + queries.first;

  PanelBuffer key_buffer(worker, {head.size, most_keys}, task.form);
  const Tile values = task.tile({task.form.words(most_keys), head.size});
  const Tile scores = task.tile({0, most_keys});
  const Tile rows = task.tile({shape.rows, task.form.words(head.size)});
  task.gather_along(op.query, first_row, head.col, shape.rows, rows);
  const Tile sums = task.sums(shape.rows);
  auto* states = reinterpret_cast<AttentionState*>(worker.scratch(2 * shape.rows));
  std::fill_n(
      states, shape.rows,
      op.sinks ? AttentionState::with_sink(element(op.sinks, head.index)) : AttentionState());

  // Blocks end at the same keys for every range of queries, which fixes the order of each sum.
  for (Span block{keys.first & -worker.kernels.product.panel_width, 0}; block.first < keys.end;
       block.first = block.end) {
    block.end = std::min(round_up(block.first + 1, block_keys), keys.end);
    const int64_t key_row = head.first_key + block.first;
    const Panels columns =
        key_buffer.pack_transposed(op.key, key_row, head.kv_col, {block.size(), head.size});
    task.gather_down(op.value, key_row, head.kv_col, block.size(), values);
    const Shape next{std::min(block_keys, keys.end - block.end), head.size};
    for (const Tensor* tensor : {&op.value, &op.key})
      task.upcoming.add(*tensor, head.first_key + block.end, head.kv_col, next);
    if (next.rows == 0) task.upcoming.add(op.out, first_row, head.col, shape);

    const Span seeing = head.queries_seeing(block);
    for (int64_t query = std::max(seeing.first, queries.first);
         query < std::min(seeing.end, queries.end); query += kStripeRows) {
      const int64_t row = query - queries.first;
      const BlockStripe stripe = task.stripe(query, block, scores);
      task.multiply(stripe, rows.from(row), columns, stripe.scores.data);
      worker.kernels.attention.weights(stripe, states + row, sums.from(row), head.size);
      task.combine(stripe, stripe.scores, values, sums.from(row), true);
    }
  }
  worker.kernels.attention.finish(states, op.dropout.keep_scale(), shape, sums,
                                  op.log_sum.data<float>(head.index) + first_row);
  worker.write(sums, op.out, first_row, head.col, shape);
}

int64_t cost_of_queries(const AttentionHead& head, Span queries) {
  const int64_t middle = (queries.first + queries.end) / 2;
  return queries.size() * head.keys_seen_by({middle, middle + 1}).size();
}

}  // namespace

void CpuBackend::compute(const Attention& op) {
  require(op.causal || op.window == 0, "attention: a window needs a causal mask");
  std::vector<AttentionHead> heads;
  int64_t total_cost = 0;
  for (int64_t number = 0; number < (op.query_offsets.rows() - 1) * op.heads(); ++number) {
    const AttentionHead& head = heads.emplace_back(op, number);
    total_cost += cost_of_queries(head, {0, head.queries});
  }
  // A query's result does not depend on the range that it is in, so ranges may suit the team.
  std::vector<std::pair<const AttentionHead*, Span>> tasks;
  std::vector<int64_t> costs;
  for (const AttentionHead& head : heads) {
    const int64_t cost = cost_of_queries(head, {0, head.queries});
    const int64_t parts = team_.parts_for(cost, total_cost);
    const Division ranges =
        Division::into_at_most(head.queries, kStripeRows,
                               std::clamp(round_up(ceil_div(head.queries, parts), kStripeRows),
                                          kMinTaskQueries, kMaxTaskQueries));
    for (int64_t i = 0; i < ranges.count; ++i) {
      tasks.emplace_back(&head, Span{ranges.start(i), ranges.start(i + 1)});
      costs.push_back(cost_of_queries(head, tasks.back().second));
    }
  }
  const OperandForm form(team_.kernels(), op.query, op.key, op.value);
  team_.for_uneven_tasks(costs, [&](Worker& worker, int64_t index) {
    HeadTask task(worker, op, *tasks[index].first, form);
    attend(task, tasks[index].second);
  });
}

void CpuBackend::compute(const MergeAttention& op) {
  const int64_t size = op.head_size();
  team_.for_rows(op.out.shape(), [&](Worker& worker, int64_t first, int64_t end) {
    float* widened = worker.scratch_for(op.part, op.part.cols());
    for (int64_t query = first; query < end; ++query) {
      const float* part = worker.read_row(op.part, query, widened);
      auto* out = op.out.data<float>(query);
      for (int64_t head = 0; head < op.heads(); ++head, part += size, out += size) {
        float& log_sum = op.log_sum.data<float>(head)[query];
        const float added = op.part_log_sum.data<float>(head)[query];
        const float ratio = std::exp(-std::abs(added - log_sum));
        const float larger = 1 / (1 + ratio);
        const bool part_leads = added > log_sum;
        worker.scale(out, part_leads ? ratio * larger : larger, nullptr, out, size);
        worker.scale(part, part_leads ? larger : ratio * larger, out, out, size);
        log_sum = std::max(log_sum, added) + std::log1p(ratio);
      }
    }
  });
}

}  // namespace bevatron::cpu
