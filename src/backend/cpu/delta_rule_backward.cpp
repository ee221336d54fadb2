// The delta rule's backward pass, in the terms of delta_chunk.h. It takes a segment's spans last
// first: it goes forward through one from its mark, keeping each chunk, and then back.

#include <numeric>

#include "backend/cpu/delta_chunk.h"

namespace bevatron::cpu {
namespace {

class DeltaGradients {
 public:
  /// `gate_sums` has a row for each segment: the gradients of the log rates, then of alpha's
  /// biases.
  DeltaGradients(Worker& worker, const DeltaRuleBackward& op, int64_t index,
                 const Tensor& gate_sums)
      : task_(worker, op.forward, index),
        op_(op),
        kernels_(task_.kernels),
        state_shape_{task_.key_size, task_.value_size},
        rate_sums_(gate_sums.data<float>(task_.segment) + task_.first_head),
        bias_sums_(rate_sums_ + op.forward.heads()),
        state_(task_.tile(state_shape_)),
        transposed_state_grad_(task_.tile({task_.value_size, task_.key_size})),
        read_grads_(task_.tile({2 * kDeltaChunk, task_.value_size})),
        transposed_written_(task_.tile({task_.value_size, kDeltaChunk})),
        by_key_(task_.tile({2 * kDeltaChunk, task_.key_size})),
        direction_grads_(task_.tile({2 * kDeltaChunk, task_.key_size})),
        weight_grads_(task_.pair_tile(2)),
        score_grads_(task_.pair_tile(2)),
        results_(worker.scratch(2 * kDeltaChunk * std::max(task_.key_size, task_.value_size))) {
    for (int64_t head = 0; head < task_.heads; ++head) {
      state_grads_.push_back(task_.tile(state_shape_));
      task_.load_state({}, 0, state_grads_.back());
      rate_sums_[head] = bias_sums_[head] = 0;
    }
    for (int64_t t = 0; t < std::min(DeltaRule::kSpan, task_.end - task_.first); t += kDeltaChunk) {
      chunks_.push_back(task_.make_chunk());
      for (int64_t head = 0; head < task_.heads; ++head) {
        transposed_states_.push_back(task_.tile({task_.value_size, task_.key_size}));
      }
    }
  }

  void run() {
    for (int64_t span = ceil_div(task_.end - task_.first, DeltaRule::kSpan) - 1; span >= 0;
         --span) {
      const int64_t first = task_.first + span * DeltaRule::kSpan;
      const int64_t count = ceil_div(std::min(DeltaRule::kSpan, task_.end - first), kDeltaChunk);
      replay(first, count);
      for (int64_t c = count - 1; c >= 0; --c) {
        const DeltaChunk& chunk = chunks_[c];
        std::fill_n(score_grads_.data, 2 * chunk.tokens * score_grads_.stride, 0.0F);
        std::fill_n(direction_grads_.data, 2 * chunk.tokens * direction_grads_.stride, 0.0F);
        for (int64_t head = 0; head < task_.heads; ++head) {
          go_back(chunk, head, transposed_states_[c * task_.heads + head]);
        }
        finish_directions(chunk);
      }
    }
  }

 private:
  /// The parts of the gradient of each token's log decay.
  struct DecayGrads {
    PerToken of_pairs;
    PerToken of_lasting{};                         ///< Counts for the tokens after it.
    std::array<float, 2 * kDeltaChunk> of_kept{};  ///< Counts for it and those before it.
    float of_state = 0;                            ///< Counts for all.
  };

  bool is_first(const DeltaChunk& chunk) const { return chunk.first == task_.first; }
  bool is_last(const DeltaChunk& chunk) const { return chunk.first + chunk.tokens == task_.end; }

  void dot_rows(Block a, Block b, Shape shape, float* out) const {
    task_.worker.kernels.product.dot_pairs(a, b, shape, out);
  }

  void replay(int64_t first, int64_t count) {
    for (int64_t c = 0; c < count; ++c) task_.prepare(chunks_[c], first + c * kDeltaChunk);
    for (int64_t head = 0; head < task_.heads; ++head) {
      task_.load_state(first > task_.first ? op_.forward.marks : Tensor(),
                       task_.mark_index(first, head), state_);
      for (int64_t c = 0; c < count; ++c) {
        const DeltaChunk& chunk = chunks_[c];
        if (!is_first(chunk)) {
          kernels_.transpose(state_, state_shape_, transposed_states_[c * task_.heads + head]);
        }
        task_.multiply({chunk.tokens, task_.value_size}, is_first(chunk) ? 0 : task_.key_size,
                       Stripes::of(chunk.keys()), state_, read_grads_);
        task_.write_values(chunk, head, read_grads_);
        if (c + 1 < count) task_.advance(chunk, head, state_);
      }
    }
  }

  void go_back(const DeltaChunk& chunk, int64_t head, Tile transposed_state) {
    DecayGrads decay_grads;
    through_values(chunk, head, decay_grads);
    if (!is_last(chunk)) through_next_state(chunk, head);
    if (!is_first(chunk)) through_state(chunk, head, transposed_state, decay_grads);
    finish_decays(chunk, head, decay_grads);
  }

  /// Leaves the gradient of `out` in read_grads_, and below it that of (I + L) U.
  void through_values(const DeltaChunk& chunk, int64_t head, DecayGrads& decay_grads) {
    const HeadChunk& own = chunk.heads[head];
    const int64_t index = task_.first_head + head;
    const Shape shape{chunk.tokens, task_.value_size};
    const Tile grads = read_grads_.from(chunk.tokens);
    task_.scale_rows(shape, nullptr, task_.read(op_.out_grad, chunk, index, shape.cols),
                     read_grads_);
    if (!is_last(chunk)) {
      task_.multiply(shape, task_.key_size, Stripes::of(chunk.keys()), state_grads_[head], grads);
      task_.scale_rows(shape, own.lasting(), grads, grads);
      dot_rows(grads, own.written, shape, decay_grads.of_lasting.data());
    }
    task_.multiply(shape, chunk.tokens, Stripes::of_transposed({own.pairs.weights, kDeltaChunk}),
                   read_grads_, grads, is_last(chunk) ? 0 : 1);
    kernels_.solve(own.key_weights(), true, shape, grads);

    task_.scale_rows(shape, own.gates.beta.data(), grads, {results_, shape.cols});
    task_.worker.write(results_, op_.grads.value, chunk.first, index * shape.cols, shape);
    dot_rows(grads, own.written, shape, results_);
    for (int64_t t = 0; t < chunk.tokens; ++t) results_[t] *= 1 - own.gates.beta[t];
    task_.worker.write(results_, op_.grads.beta, chunk.first, index, Shape{chunk.tokens});

    kernels_.transpose(own.written, shape, transposed_written_);
    task_.multiply({2 * chunk.tokens, chunk.tokens}, shape.cols, Stripes::of(read_grads_),
                   transposed_written_, weight_grads_);
    kernels_.weigh_pairs_backward(own.gates, own.pairs, weight_grads_.data, score_grads_.data,
                                  decay_grads.of_pairs.data());
  }

  /// What the keys owe to their part in S'.
  void through_next_state(const DeltaChunk& chunk, int64_t head) {
    const HeadChunk& own = chunk.heads[head];
    const Shape shape{chunk.tokens, task_.key_size};
    const Tile key_grads = direction_grads_.from(chunk.tokens);
    kernels_.transpose(state_grads_[head], state_shape_, transposed_state_grad_);
    task_.multiply(shape, task_.value_size, Stripes::of(own.written), transposed_state_grad_,
                   by_key_);
    kernels_.mix_rows(shape, own.lasting(), by_key_, nullptr, key_grads, key_grads);
  }

  /// Through Q S and K S, which also takes the state's gradient to the chunk's start.
  void through_state(const DeltaChunk& chunk, int64_t head, Tile transposed_state,
                     DecayGrads& decay_grads) {
    const HeadChunk& own = chunk.heads[head];
    const Shape shape{2 * chunk.tokens, task_.key_size};
    const float kept = own.kept[chunk.tokens - 1];
    std::array<float, 2 * kDeltaChunk> factors;
    for (int64_t t = 0; t < chunk.tokens; ++t) {
      factors[t] = own.kept[t];
      factors[chunk.tokens + t] = -own.gates.beta[t] * own.kept[t];
    }
    task_.scale_rows({shape.rows, task_.value_size}, factors.data(), read_grads_, read_grads_);
    task_.multiply(shape, task_.value_size, Stripes::of(read_grads_), transposed_state, by_key_);
    dot_rows(chunk.directions, by_key_, shape, decay_grads.of_kept.data());
    kernels_.mix_rows(shape, nullptr, by_key_, nullptr, direction_grads_, direction_grads_);
    if (!is_last(chunk)) {
      dot_rows(transposed_state, transposed_state_grad_, {task_.value_size, task_.key_size},
               results_);
      decay_grads.of_state = kept * std::accumulate(results_, results_ + task_.value_size, 0.0F);
    }
    task_.multiply(state_shape_, shape.rows, Stripes::of_transposed(chunk.directions), read_grads_,
                   state_grads_[head], kept);
  }

  void finish_decays(const DeltaChunk& chunk, int64_t head, const DecayGrads& parts) {
    const DeltaGates& gates = chunk.heads[head].gates;
    PerToken grads = parts.of_pairs;
    float later = parts.of_state;
    for (int64_t t = chunk.tokens - 1; t >= 0; --t) {
      later += parts.of_kept[t] + parts.of_kept[chunk.tokens + t];
      grads[t] += later;
    }
    float earlier = 0;
    float rate_sum = 0;
    float bias_sum = 0;
    for (int64_t t = 0; t < chunk.tokens; ++t) {
      const float log_decay_grad = grads[t] + earlier;
      earlier += parts.of_lasting[t];
      grads[t] = log_decay_grad * gates.slope[t];
      rate_sum += log_decay_grad * gates.log_decay[t];
      bias_sum += grads[t];
    }
    rate_sums_[head] += rate_sum;
    bias_sums_[head] += bias_sum;
    task_.worker.write(grads.data(), op_.grads.alpha, chunk.first, task_.first_head + head,
                       Shape{chunk.tokens});
  }

  /// Through the scores, which the heads share, and the scaling of queries and keys.
  void finish_directions(const DeltaChunk& chunk) {
    const Shape both{2 * chunk.tokens, task_.key_size};
    const Shape half{chunk.tokens, task_.key_size};
    task_.multiply(both, chunk.tokens, Stripes::of(score_grads_), chunk.keys(), direction_grads_,
                   1);
    task_.multiply(half, both.rows, Stripes::of_transposed(score_grads_), chunk.directions,
                   direction_grads_.from(chunk.tokens), 1);
    std::array<float, 2 * kDeltaChunk> along;
    dot_rows(chunk.directions, direction_grads_, both, along.data());
    for (int64_t r = 0; r < both.rows; ++r) {
      along[r] *= -chunk.factors[r] * static_cast<float>(r < chunk.tokens ? task_.key_size : 1);
    }
    kernels_.mix_rows(both, chunk.factors.data(), direction_grads_, along.data(), chunk.directions,
                      {results_, both.cols});
    const int64_t col = task_.key_head * task_.key_size;
    task_.worker.write(results_, op_.grads.query, chunk.first, col, half);
    task_.worker.write(results_ + half.count(), op_.grads.key, chunk.first, col, half);
  }

  const DeltaTask task_;
  const DeltaRuleBackward& op_;
  const DeltaKernels& kernels_;
  const Shape state_shape_;
  float* rate_sums_;
  float* bias_sums_;
  std::vector<Tile> state_grads_;        ///< For each head.
  std::vector<DeltaChunk> chunks_;       ///< Of the span.
  std::vector<Tile> transposed_states_;  ///< For each of those chunks and each head.
  Tile state_, transposed_state_grad_, read_grads_, transposed_written_, by_key_;
  Tile direction_grads_, weight_grads_, score_grads_;
  float* results_;
};

}  // namespace

void CpuBackend::compute(const DeltaRuleBackward& op) {
  const int64_t heads = op.forward.heads();
  const Tensor gate_sums = empty(DType::f32, {op.forward.segments(), 2 * heads});
  team_.for_tasks(
      op.forward.segments() * op.forward.key_heads(),
      [&](Worker& worker, int64_t task) { DeltaGradients(worker, op, task, gate_sums).run(); });
  sum_partials(gate_sums.slice_cols(0, heads), op.log_rate_grad);
  sum_partials(gate_sums.slice_cols(heads, heads), op.alpha_bias_grad);
}

}  // namespace bevatron::cpu
