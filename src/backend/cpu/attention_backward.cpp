// The backward pass of attention. A task takes a
// whole head or, where heads are too few for the threads, one block of its keys. Either way a
// query's gradient is the sum of its blocks' parts in their order, and so has the same bits.

#include <cmath>

#include "backend/cpu/attention_head.h"
#include "backend/cpu/cpu_backend.h"
#include "tensor/host.h"

namespace bevatron::cpu {
namespace {

void dot_outputs(Team& team, const Attention& op, const Tensor& out_grad, Tile out_dots) {
  team.for_rows(op.out.shape(), [&](Worker& worker, int64_t first, int64_t end) {
    float* widened_out = worker.scratch_for(op.out, op.out.cols());
    float* widened_grad = worker.scratch_for(out_grad, op.out.cols());
    float* dots = worker.scratch(op.heads());
    for (int64_t row = first; row < end; ++row) {
      worker.kernels.product.dot_pairs({worker.read_row(out_grad, row, widened_grad), op.head_size},
                                       {worker.read_row(op.out, row, widened_out), op.head_size},
                                       {op.heads(), op.head_size}, dots);
      for (int64_t head = 0; head < op.heads(); ++head) out_dots.row(head)[row] = dots[head];
    }
  });
}

/// All heads' backward passes.
class BackwardTasks {
 public:
  BackwardTasks(Team& team, const Attention& op, const AttentionGrads& grads)
      : team_(team), op_(op), grads_(grads), stride_(round_up(op.head_size, kLineFloats)) {
    int64_t total_cost = 0;
    for (int64_t number = 0; number < (op.query_offsets.rows() - 1) * op.heads(); ++number)
      total_cost += cost_of(heads_.emplace_back(op, number));
    const int64_t block_keys = keys_per_backward_block(op.head_size);
    for (const AttentionHead& head : heads_) {
      if (head.keys <= block_keys || team.parts_for(cost_of(head), total_cost) == 1) {
        whole_heads_.push_back({&head, {0, head.keys}});
        continue;
      }
      for (int64_t key = 0; key < head.keys; key += block_keys)
        add_block(head, {key, std::min(key + block_keys, head.keys)});
    }
  }

  void run() {
    float* floats =
        team_.shared_scratch((most_rows_ + 2 * most_queries_) * stride_ + op_.log_sum.count());
    partials_ = {floats, stride_};
    carried_in_ = partials_.from(most_rows_);
    carried_out_ = carried_in_.from(most_queries_);
    out_dots_ = {carried_out_.row(most_queries_), op_.query.rows()};
    dot_outputs(team_, op_, grads_.out, out_dots_);
    for (const std::vector<Part>& wave : waves_) {
      std::vector<Part> parts = std::exchange(whole_heads_, {});
      parts.insert(parts.end(), wave.begin(), wave.end());
      run_parts(parts);
      add_partials(wave);
    }
  }

  /// After run(): each output times its gradient, as [heads, queries].
  Block out_dots() const { return out_dots_; }

 private:
  struct Part {
    const AttentionHead* head;
    Span keys;
    Span partial;  ///< A block's rows of partials_.

    bool is_whole() const { return keys.size() == head->keys; }
    Span queries() const { return head->queries_seeing(keys); }
  };

  static int64_t cost_of(const Part& part) {
    const int64_t middle = (part.keys.first + part.keys.end) / 2;
    return part.keys.size() * part.head->queries_seeing({middle, middle + 1}).size();
  }
  static int64_t cost_of(const AttentionHead& head) { return cost_of({&head, {0, head.keys}}); }

  /// Blocks run in waves, which bounds the memory of their parts of the queries' gradients: by
  /// kWaveFloats for each thread, or by one block for each.
  void add_block(const AttentionHead& head, Span keys) {
    constexpr int64_t kWaveFloats = int64_t{1} << 21;
    const int64_t rows = head.queries_seeing(keys).size() + kStripeRows;
    const std::vector<Part>& wave = waves_.back();
    int64_t first = wave.empty() ? 0 : wave.back().partial.end;
    const int64_t threads = team_.size();
    // A wave ends with a whole round of the threads, so the next round has to fit.
    if (!wave.empty() && std::ssize(wave) % threads == 0 &&
        (first + threads * rows) * stride_ > threads * kWaveFloats) {
      waves_.emplace_back();
      first = 0;
    }
    waves_.back().push_back({&head, keys, {first, first + rows}});
    most_rows_ = std::max(most_rows_, first + rows);
    most_queries_ = std::max(most_queries_, head.queries);
  }

  void run_parts(std::span<const Part> parts) {
    std::vector<int64_t> costs;
    for (const Part& part : parts) costs.push_back(cost_of(part));
    const OperandForm form(team_.kernels(), op_.query, op_.key, op_.value, grads_.out);
    team_.for_uneven_tasks(costs, [&](Worker& worker, int64_t index) {
      const Part& part = parts[index];
      const AttentionHead& head = *part.head;
      HeadTask task(worker, op_, head, form);
      const Tile sums =
          part.is_whole() ? task.sums(head.queries) : partials_.from(part.partial.first);
      run_backward(task, grads_, out_dots_.row(head.index) + head.first_query, part.keys, sums);
      if (part.is_whole())
        worker.write(sums, grads_.query, head.first_query, head.col, {head.queries, head.size});
    });
  }

  /// A wave's first head may go on from the last wave, and its last head into the next.
  void add_partials(std::span<const Part> wave) {
    struct Band {
      std::span<const Part> blocks;  ///< Of one head.
      Span queries;
    };
    std::vector<Band> bands;
    const int64_t step = ceil_div(Team::kTaskElements / 8, stride_);
    while (!wave.empty()) {
      const AttentionHead* head = wave.front().head;
      const auto blocks = wave.first(std::ranges::count(wave, head, &Part::head));
      wave = wave.subspan(blocks.size());
      const Span queries{blocks.front().queries().first, blocks.back().queries().end};
      for (int64_t query = queries.first; query < queries.end; query += step)
        bands.push_back({blocks, {query, std::min(query + step, queries.end)}});
    }
    team_.for_tasks(std::ssize(bands), [&](Worker& worker, int64_t task) {
      add_band(worker, bands[task].blocks, bands[task].queries);
    });
    std::swap(carried_in_, carried_out_);
  }

  void add_band(Worker& worker, std::span<const Part> blocks, Span band) const {
    const AttentionHead& head = *blocks.front().head;
    const Span keys{blocks.front().keys.first, blocks.back().keys.end};
    const auto rows_before = [&](int64_t query) {
      return std::clamp(query, band.first, band.end) - band.first;
    };
    const int64_t begun =
        keys.first > 0 ? rows_before(head.queries_seeing({0, keys.first}).end) : 0;
    const int64_t finished = keys.end < head.keys
                                 ? rows_before(head.queries_seeing({keys.end, head.keys}).first)
                                 : band.size();
    const Tile sums{worker.scratch(band.size() * stride_), stride_};
    std::copy_n(carried_in_.row(band.first), begun * stride_, sums.data);
    std::fill(sums.row(begun), sums.row(band.size()), 0.0F);
    for (const Part& block : blocks) {
      const Span queries = block.queries();
      const Span rows{rows_before(queries.first), rows_before(queries.end)};
      if (rows.size() <= 0) continue;
      worker.add(partials_.row(block.partial.first + band.first + rows.first - queries.first),
                 sums.row(rows.first), rows.size() * stride_);
    }
    worker.write(sums, grads_.query, head.first_query + band.first, head.col,
                 {finished, head.size});
    std::copy(sums.row(finished), sums.row(band.size()), carried_out_.row(band.first + finished));
  }

  Team& team_;
  const Attention& op_;
  const AttentionGrads& grads_;
  int64_t stride_;
  std::vector<AttentionHead> heads_;
  std::vector<Part> whole_heads_;  ///< They run with the first wave.
  std::vector<std::vector<Part>> waves_{1};
  int64_t most_rows_ = 0;     ///< Of any wave's partials.
  int64_t most_queries_ = 0;  ///< Of any head in blocks.
  Tile partials_;
  Tile carried_in_;  ///< The sums of the queries that the last wave left unfinished.
  Tile carried_out_;
  Tile out_dots_;
};

/// A sink is a score whose value is zero.
void sink_gradients(Team& team, const Attention& op, Block out_dots, const Tensor& grads) {
  team.for_tasks(op.heads(), [&](Worker& /*worker*/, int64_t head) {
    const auto sink = static_cast<float>(element(op.sinks, head));
    const float* log_sums = op.log_sum.data<float>(head);
    const float* dots = out_dots.row(head);
    const auto offsets = op.query_offsets.values<int32_t>();
    double sum = 0;
    for (int64_t query = offsets.front(); query < offsets.back(); ++query)
      sum -= std::exp(sink - log_sums[query]) * dots[query];
    grads.data<float>()[head] = static_cast<float>(sum);
  });
}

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
  // Heads that share keys get gradients of their own first, so that they can be apart in tasks.
  const bool grouped = op.groups() < op.heads();
  AttentionGrads per_head = grads;
  if (grouped) {
    per_head.key = empty(DType::f32, {op.key.rows(), op.query.cols()});
    per_head.value = empty_like(per_head.key);
  }
  BackwardTasks tasks(team_, op, per_head);
  tasks.run();
  if (grads.sinks.sum) {
    const Tensor sink_grads = empty(DType::f32, {1, op.heads()});
    sink_gradients(team_, op, tasks.out_dots(), sink_grads);
    sum_partials(sink_grads, grads.sinks);
  }
  if (grouped) {
    sum_groups(team_, per_head.key, grads.key, op.head_size);
    sum_groups(team_, per_head.value, grads.value, op.head_size);
  }
}

}  // namespace bevatron::cpu
