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
    std::vector<Part> blocks;
    for (const AttentionHead& head : heads_) {
      if (head.keys <= kBackwardKeys || team.parts_for(cost_of(head), total_cost) == 1) {
        parts_.push_back({&head, {0, head.keys}});
        continue;
      }
      for (int64_t key = 0; key < head.keys; key += kBackwardKeys)
        blocks.push_back({&head, {key, std::min(key + kBackwardKeys, head.keys)}});
      most_queries_ = std::max(most_queries_, head.queries);
    }
    whole_heads_ = std::ssize(parts_);
    parts_.insert(parts_.end(), blocks.begin(), blocks.end());
  }

  /// Blocks run in waves, which bounds the memory of their parts of the queries' gradients.
  void run() {
    const int64_t blocks = std::ssize(parts_) - whole_heads_;
    const Division waves = Division::into_at_most(blocks, 1, kWaveTasksPerThread * team_.size());
    const int64_t slot_floats = blocks > 0 ? (waves.largest() + 2) * slot_size() : 0;
    slots_ = team_.shared_scratch(slot_floats + op_.log_sum.count());
    out_dots_ = {slots_ + slot_floats, op_.query.rows()};
    dot_outputs(team_, op_, grads_.out, out_dots_);
    for (int64_t wave = 0; wave < std::max<int64_t>(waves.count, 1); ++wave) {
      const int64_t first = whole_heads_ + (blocks > 0 ? waves.start(wave) : 0);
      const int64_t end = whole_heads_ + (blocks > 0 ? waves.start(wave + 1) : 0);
      run_parts({wave == 0 ? 0 : first, end}, first);
      add_parts({first, end}, wave);
    }
  }

  /// After run(): each output times its gradient, as [heads, queries].
  Block out_dots() const { return out_dots_; }

 private:
  static constexpr int64_t kWaveTasksPerThread = 4;

  struct Part {
    const AttentionHead* head;
    Span keys;
  };

  static int64_t cost_of(const Part& part) {
    const int64_t middle = (part.keys.first + part.keys.end) / 2;
    return part.keys.size() * part.head->queries_seeing({middle, middle + 1}).size();
  }
  static int64_t cost_of(const AttentionHead& head) { return cost_of({&head, {0, head.keys}}); }

  int64_t slot_size() const { return (most_queries_ + kStripeRows) * stride_; }
  /// Slots 0 and 1 take turns to carry a head's sums into the next wave.
  Tile slot(int64_t index) const { return {slots_ + index * slot_size(), stride_}; }

  void run_parts(Span range, int64_t first_block) {
    std::vector<int64_t> costs;
    for (int64_t i = range.first; i < range.end; ++i) costs.push_back(cost_of(parts_[i]));
    const OperandForm form(team_.kernels(), op_.query, op_.key, op_.value, grads_.out);
    team_.for_uneven_tasks(costs, [&](Worker& worker, int64_t offset) {
      const int64_t index = range.first + offset;
      const AttentionHead& head = *parts_[index].head;
      HeadTask task(worker, op_, head, form);
      const Span keys = parts_[index].keys;
      const float* dots = out_dots_.row(head.index) + head.first_query;
      if (index < first_block) {
        const Tile sums = task.sums(head.queries);
        run_backward(task, grads_, dots, keys, sums);
        worker.write(sums, grads_.query, head.first_query, head.col, {head.queries, head.size});
      } else {
        run_backward(task, grads_, dots, keys, slot(2 + index - first_block));
      }
    });
  }

  void add_parts(Span range, int64_t wave) {
    std::vector<Span> runs;  // Of the parts of one head.
    for (int64_t i = range.first; i < range.end; ++i) {
      if (i == range.first || parts_[i].head != parts_[i - 1].head) runs.push_back({i, i});
      ++runs.back().end;
    }
    const int64_t step = ceil_div(Team::kTaskElements / 8, stride_);
    const int64_t bands = ceil_div(most_queries_, step);
    team_.for_tasks(std::ssize(runs) * bands, [&](Worker& worker, int64_t task) {
      const Span run = runs[task / bands];
      const AttentionHead& head = *parts_[run.first].head;
      const Span band{task % bands * step, std::min((task % bands + 1) * step, head.queries)};
      if (band.size() <= 0) return;
      const int64_t count = band.size() * stride_;
      const bool is_last = parts_[run.end - 1].keys.end == head.keys;
      const Tile sums =
          is_last ? Tile{worker.scratch(count), stride_} : slot(wave % 2).from(band.first);
      if (parts_[run.first].keys.first == 0) {
        std::fill_n(sums.data, count, 0.0F);
      } else {
        std::copy_n(slot(1 - wave % 2).row(band.first), count, sums.data);
      }
      for (int64_t i = run.first; i < run.end; ++i) {
        const Span queries = head.queries_seeing(parts_[i].keys);
        const Span both{std::max(queries.first, band.first), std::min(queries.end, band.end)};
        if (both.size() <= 0) continue;
        worker.add(slot(2 + i - range.first).row(both.first - queries.first),
                   sums.row(both.first - band.first), both.size() * stride_);
      }
      if (!is_last) return;
      worker.write(sums, grads_.query, head.first_query + band.first, head.col,
                   {band.size(), head.size});
    });
  }

  Team& team_;
  const Attention& op_;
  const AttentionGrads& grads_;
  int64_t stride_;
  std::vector<AttentionHead> heads_;
  std::vector<Part> parts_;  ///< Whole heads, and then the blocks of the others.
  int64_t whole_heads_ = 0;
  int64_t most_queries_ = 0;  ///< Of any head in blocks.
  float* slots_ = nullptr;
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
