#include <cmath>

#include "backend/cpu/delta_chunk.h"

namespace bevatron::cpu {

static_assert(DeltaRule::kSpan % kDeltaChunk == 0);

DeltaTask::DeltaTask(Worker& thread, const DeltaRule& rule, int64_t task)
    : worker(thread),
      kernels(thread.kernels.delta),
      op(rule),
      segment(task / op.key_heads()),
      key_head(task % op.key_heads()),
      heads(op.heads() / op.key_heads()),
      first_head(key_head * heads),
      key_size(op.key_size),
      value_size(op.value_size()),
      first(*op.offsets.data<int32_t>(segment)),
      end(*op.offsets.data<int32_t>(segment + 1)),
      log_rates_(worker.read_vector(op.log_rate)),
      alpha_biases_(worker.read_vector(op.alpha_bias)),
      widened_(worker.scratch(kDeltaChunk * std::max(key_size, value_size))),
      transposed_keys_(tile({key_size, kDeltaChunk})),
      lasting_values_(tile({kDeltaChunk, value_size})) {}

Tile DeltaTask::tile(Shape shape) const {
  // An odd number of cache lines in a row spreads a panel over all of the cache's sets.
  constexpr int64_t kLine = 16;
  const int64_t stride = (ceil_div(shape.cols, kLine) | 1) * kLine;
  return {worker.scratch(round_up(shape.rows, kLine) * stride), stride};
}

DeltaChunk DeltaTask::make_chunk() const {
  DeltaChunk chunk{.directions = tile({2 * kDeltaChunk, key_size}), .scores = pair_tile(2)};
  for (int64_t head = 0; head < heads; ++head) {
    chunk.heads.push_back({.pairs = {0, chunk.scores.data, pair_tile(1).data, pair_tile(2).data},
                           .written = tile({kDeltaChunk, value_size})});
  }
  return chunk;
}

void DeltaTask::multiply(Shape shape, int64_t depth, Stripes a, Tile b, Tile out,
                         float kept) const {
  const ProductKernels& product = worker.kernels.product;
  product.multiply({.rows = shape.rows,
                    .cols = shape.cols,
                    .depth = depth,
                    .a = a,
                    .b = {b.data, product.panel_width, b.stride},
                    .out = out.data,
                    .out_stride = out.stride,
                    .addend = kept != 0 ? Block(out) : Block(),
                    .addend_scale = kept});
}

void DeltaTask::load_directions(DeltaChunk& chunk) const {
  const Shape shape{chunk.tokens, key_size};
  for (const bool keys : {false, true}) {
    const Block raw = read(keys ? op.in.key : op.in.query, chunk, key_head, key_size);
    const float length = keys ? 1 : 1 / std::sqrt(static_cast<float>(key_size));
    float* factors = chunk.factors.data() + (keys ? chunk.tokens : 0);
    worker.kernels.product.dot_pairs(raw, raw, shape, factors);
    for (int64_t t = 0; t < chunk.tokens; ++t) {
      factors[t] = length / std::sqrt(factors[t] + static_cast<float>(DeltaRule::kLengthEpsilon));
    }
    scale_rows(shape, factors, raw, keys ? chunk.keys() : chunk.directions);
  }
}

void DeltaTask::load_gates(DeltaChunk& chunk, int64_t head) const {
  HeadChunk& own = chunk.heads[head];
  const int64_t index = first_head + head;
  const auto load = [&](const Tensor& tensor, float bias, PerToken& to) {
    const Block column = read(tensor, chunk, index, 1);
    for (int64_t t = 0; t < kDeltaChunk; ++t) to[t] = t < chunk.tokens ? *column.row(t) + bias : 0;
  };
  load(op.in.beta, 0, own.gates.beta);
  load(op.in.alpha, alpha_biases_[index], own.gates.log_decay);
  kernels.gates(std::exp(log_rates_[index]), own.gates);
  own.pairs.tokens = chunk.tokens;
  kernels.weigh_pairs(own.gates, own.pairs);
  // The state meets this factor once for each chunk, so its rounding errors should not add up.
  double log_kept = 0;
  for (int64_t t = 0; t < chunk.tokens; ++t) {
    own.kept[t] = own.gates.decay[0] * own.pairs.decays[t * kDeltaChunk];
    log_kept += own.gates.log_decay[t];
  }
  own.kept[chunk.tokens - 1] = static_cast<float>(std::exp(log_kept));
}

void DeltaTask::prepare(DeltaChunk& chunk, int64_t token) const {
  chunk.first = token;
  chunk.tokens = op.states ? 1 : std::min(kDeltaChunk, end - token);
  load_directions(chunk);
  kernels.transpose(chunk.keys(), {chunk.tokens, key_size}, transposed_keys_);
  multiply({2 * chunk.tokens, chunk.tokens}, key_size, Stripes::of(chunk.directions),
           transposed_keys_, chunk.scores);
  for (int64_t head = 0; head < heads; ++head) load_gates(chunk, head);
}

void DeltaTask::write_values(const DeltaChunk& chunk, int64_t head, Block recalled) const {
  const HeadChunk& own = chunk.heads[head];
  const Shape shape{chunk.tokens, value_size};
  PerToken erased;
  for (int64_t t = 0; t < chunk.tokens; ++t) erased[t] = -own.gates.beta[t] * own.kept[t];
  kernels.mix_rows(shape, own.gates.beta.data(),
                   read(op.in.value, chunk, first_head + head, value_size), erased.data(), recalled,
                   own.written);
  kernels.solve(own.key_weights(), false, shape, own.written);
}

void DeltaTask::advance(const DeltaChunk& chunk, int64_t head, Tile state) const {
  const HeadChunk& own = chunk.heads[head];
  scale_rows({chunk.tokens, value_size}, own.lasting(), own.written, lasting_values_);
  multiply({key_size, value_size}, chunk.tokens, Stripes::of_transposed(chunk.keys()),
           lasting_values_, state, own.kept[chunk.tokens - 1]);
}

void DeltaTask::load_state(const Tensor& states, int64_t index, Tile state) const {
  if (!states) {
    std::fill_n(state.data, key_size * state.stride, 0.0F);
    return;
  }
  scale_rows({key_size, value_size}, nullptr,
             {states.data<float>(index * key_size), states.row_stride()}, state);
}

void DeltaTask::store_state(Block state, const Tensor& states, int64_t index) const {
  scale_rows({key_size, value_size}, nullptr, state,
             {states.data<float>(index * key_size), states.row_stride()});
}

void CpuBackend::compute(const DeltaRule& op) {
  team_.for_tasks(op.segments() * op.key_heads(), [&](Worker& worker, int64_t index) {
    const DeltaTask task(worker, op, index);
    const int64_t first_state = task.segment * op.heads() + task.first_head;
    std::vector<Tile> states;
    for (int64_t head = 0; head < task.heads; ++head) {
      states.push_back(task.tile({task.key_size, task.value_size}));
      task.load_state(op.states, first_state + head, states.back());
    }
    DeltaChunk chunk = task.make_chunk();
    const Tile recalled = task.tile({2 * kDeltaChunk, task.value_size});
    const Tile out{worker.scratch(kDeltaChunk * task.value_size), task.value_size};
    for (int64_t token = task.first; token < task.end; token += chunk.tokens) {
      task.prepare(chunk, token);
      const Shape shape{chunk.tokens, task.value_size};
      const bool blank = token == task.first && !op.states;
      for (int64_t head = 0; head < task.heads; ++head) {
        const HeadChunk& own = chunk.heads[head];
        if (op.marks && token > task.first && (token - task.first) % DeltaRule::kSpan == 0) {
          task.store_state(states[head], op.marks, task.mark_index(token, head));
        }
        task.multiply({2 * chunk.tokens, task.value_size}, blank ? 0 : task.key_size,
                      Stripes::of(chunk.directions), states[head], recalled);
        task.write_values(chunk, head, recalled.from(chunk.tokens));
        task.scale_rows(shape, own.kept.data(), recalled, out);
        task.multiply(shape, chunk.tokens, Stripes::of({own.pairs.weights, kDeltaChunk}),
                      own.written, out, 1);
        worker.write(out.data, op.out, token, (task.first_head + head) * task.value_size, shape);
        if (op.states || token + chunk.tokens < task.end) task.advance(chunk, head, states[head]);
      }
    }
    for (int64_t head = 0; op.states && head < task.heads; ++head) {
      task.store_state(states[head], op.states, first_state + head);
    }
  });
}

}  // namespace bevatron::cpu
