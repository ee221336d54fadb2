#include <cmath>
#include <valarray>

#include "ops/delta_net.h"
#include "ops/reference.h"
#include "ops/trial.h"

namespace bevatron {

using namespace reference;

namespace {

using Numbers = std::valarray<double>;
/// A head's state, or its gradient, as a row for each channel of the key.
using StateRows = std::vector<Numbers>;

Numbers numbers_at(const Tensor& tensor, int64_t row, int64_t part, int64_t size) {
  Numbers values(size);
  for (int64_t c = 0; c < size; ++c) values[c] = element(tensor, row, part * size + c);
  return values;
}

void add_numbers(const Numbers& values, const Tensor& tensor, int64_t row, int64_t part) {
  const auto size = static_cast<int64_t>(values.size());
  for (int64_t c = 0; c < size; ++c) add_to(tensor, row, part * size + c, values[c]);
}

Tensor zeros_to_add_to(Shape shape) {
  Tensor zeros = Tensor::on_host(DType::f64, shape);
  Fill{zeros, 0}.reference();
  return zeros;
}

/// S^T key
Numbers recall(const StateRows& state, const Numbers& key) {
  Numbers sum(state.front().size());
  for (size_t i = 0; i < state.size(); ++i) sum += key[i] * state[i];
  return sum;
}

/// S value
Numbers match(const StateRows& state, const Numbers& value) {
  Numbers dots(state.size());
  for (size_t i = 0; i < state.size(); ++i) dots[i] = (state[i] * value).sum();
  return dots;
}

/// S += key value^T
void memorize(StateRows& state, const Numbers& key, const Numbers& value) {
  for (size_t i = 0; i < state.size(); ++i) state[i] += key[i] * value;
}

struct Direction {
  explicit Direction(const Numbers& x)
      : length(std::sqrt((x * x).sum() + DeltaRule::kLengthEpsilon)), unit(x / length) {}

  /// The gradient of x, from that of `unit`.
  Numbers backward(const Numbers& grad) const {
    return (grad - unit * (unit * grad).sum()) / length;
  }

  double length;
  Numbers unit;
};

/// What one token does to one head's state.
struct DeltaStep {
  DeltaStep(const DeltaRule& op, int64_t token, int64_t head, StateRows& state)
      : key_head(head / (op.heads() / op.key_heads())),
        query(numbers_at(op.in.query, token, key_head, op.key_size)),
        key(numbers_at(op.in.key, token, key_head, op.key_size)),
        beta(1 / (1 + std::exp(-element(op.in.beta, token, head)))),
        rate(std::exp(element(op.log_rate, head))),
        alpha(element(op.in.alpha, token, head) + element(op.alpha_bias, head)),
        log_decay(-rate * (std::max(alpha, 0.0) + std::log1p(std::exp(-std::abs(alpha))))) {
    for (Numbers& row : state) row *= std::exp(log_decay);
    decayed = state;
    surprise = numbers_at(op.in.value, token, head, op.value_size()) - recall(state, key.unit);
    memorize(state, key.unit, beta * surprise);
  }

  int64_t key_head;
  Direction query, key;
  double beta, rate, alpha, log_decay;
  StateRows decayed;
  Numbers surprise;
};

void store_state(const StateRows& state, const Tensor& to, int64_t index) {
  const int64_t rows = std::ssize(state);
  define(to.slice_rows(index * rows, rows), [&](int64_t r, int64_t c) { return state[r][c]; });
}

struct DeltaSize {
  int64_t key_heads, heads, key_size, value_size;
  std::vector<double> offsets;
  double least_log_rate, greatest_log_rate;
};

void check_delta_rule(Trial& t) {
  const DeltaSize sizes[] = {
      {1, 1, 64, 64, {0, 35}, -4, -2},
      {2, 6, 5, 7, {0, 1, 1, 34, 98}, -3, 3},
      {1, 2, 18, 7, {0, 3, 530, 787}, -7, -5},  // Memories that outlast spans.
      {1, 2, 3, 19, {0, 40}, 7, 9},             // Decays that leave nothing.
  };
  for (bool accumulate = false; const DeltaSize& size : sizes) {
    const int64_t tokens = std::lround(size.offsets.back());
    const Shape keys{tokens, size.key_heads * size.key_size};
    const Shape values{tokens, size.heads * size.value_size};
    const Shape gates{tokens, size.heads};
    const auto inputs = [&] {
      return DeltaInputs{t.matrix(keys), t.matrix(keys), t.matrix(values, 4), t.matrix(gates, 4),
                         t.matrix(gates, 4)};
    };
    const auto sink = [&] {
      return GradientSink{t.dense(DType::f32, {size.heads}, -1, 1), accumulate};
    };
    DeltaRule op{
        .in = inputs(),
        .log_rate = t.dense(t.dtype, {size.heads}, size.least_log_rate, size.greatest_log_rate),
        .alpha_bias = t.vector(size.heads),
        .offsets = t.list(DType::i32, size.offsets),
        .key_size = size.key_size,
        .out = t.matrix(values)};
    op.marks = t.dense(DType::f32, op.marks_shape(), -1, 1);
    t.run(op);
    t.run(DeltaRuleBackward{op, t.matrix(values), inputs(), sink(), sink()});
    accumulate = !accumulate;

    if (tokens > DeltaRule::kSpan) continue;  // Spans mean nothing to given states.
    op.out = t.matrix(values);
    op.marks = {};
    op.states =
        t.dense(DType::f32, {op.segments() * size.heads * size.key_size, size.value_size}, -1, 1);
    t.run(op);
  }
}

}  // namespace

OpCost DeltaRule::cost() const {
  OpCost cost = pass_over("delta rule", in.value, in.query, in.key, out, marks, states, states);
  // Each token reads the state twice and adds to it once, in fp32 whatever the operands are.
  cost.flops = 6 * static_cast<double>(in.value.count()) * static_cast<double>(key_size);
  cost.fused = true;
  return cost;
}

OpCost DeltaRuleBackward::cost() const {
  OpCost cost = forward.cost();
  cost.label = "delta rule, backward";
  cost.bytes += pass_over({}, grads.query, grads.key, grads.value).bytes;
  cost.flops *= 2;
  // A GPU's: unit queries and keys, and for each head three sums by key and two by value.
  const int64_t by_key = forward.in.beta.count() * forward.key_size;
  cost.scratch_bytes =
      (2 * grads.key.count() + 3 * by_key + 2 * grads.value.count()) * size_of(DType::f32);
  return cost;
}

void DeltaRule::reference() const {
  for (int64_t segment = 0; segment < segments(); ++segment) {
    const int64_t first = index_at(offsets, segment);
    for (int64_t head = 0; head < heads(); ++head) {
      const int64_t index = segment * heads() + head;
      StateRows state(key_size, Numbers(value_size()));
      for (int64_t i = 0; states && i < key_size; ++i) {
        state[i] = numbers_at(states, index * key_size + i, 0, value_size());
      }
      for (int64_t token = first; token < index_at(offsets, segment + 1); ++token) {
        if (marks && token > first && (token - first) % kSpan == 0) {
          store_state(state, marks, mark_index(token, head, heads()));
        }
        const DeltaStep step(*this, token, head, state);
        const Numbers read = recall(state, step.query.unit) / std::sqrt(key_size);
        for (int64_t c = 0; c < value_size(); ++c) {
          set_element(out, token, head * value_size() + c, read[c]);
        }
      }
      if (states) store_state(state, states, index);
    }
  }
}

void DeltaRuleBackward::reference() const {
  const DeltaRule& op = forward;
  const Tensor query = zeros_to_add_to(op.in.query.shape());
  const Tensor key = zeros_to_add_to(op.in.key.shape());
  const Tensor value = zeros_to_add_to(op.in.value.shape());
  const Tensor alpha = zeros_to_add_to(op.in.alpha.shape());
  const Tensor log_rate = zeros_to_add_to(op.in.alpha.shape());
  for (int64_t segment = 0; segment < op.segments(); ++segment) {
    const int64_t first = index_at(op.offsets, segment);
    const int64_t end = index_at(op.offsets, segment + 1);
    for (int64_t head = 0; head < op.heads(); ++head) {
      StateRows state(op.key_size, Numbers(op.value_size()));
      StateRows state_grad = state;
      std::vector<DeltaStep> steps;
      for (int64_t token = first; token < end; ++token) steps.emplace_back(op, token, head, state);
      for (int64_t token = end - 1; token >= first; --token) {
        const DeltaStep& step = steps[token - first];
        state = step.decayed;
        memorize(state, step.key.unit, step.beta * step.surprise);
        const Numbers read_grad =
            numbers_at(out_grad, token, head, op.value_size()) / std::sqrt(op.key_size);
        add_numbers(step.query.backward(match(state, read_grad)), query, token, step.key_head);
        memorize(state_grad, step.query.unit, read_grad);

        const Numbers value_grad = step.beta * recall(state_grad, step.key.unit);
        const Numbers key_grad =
            match(state_grad, step.beta * step.surprise) - match(step.decayed, value_grad);
        add_numbers(value_grad, value, token, head);
        add_numbers(step.key.backward(key_grad), key, token, step.key_head);
        set_element(grads.beta, token, head, (1 - step.beta) * (value_grad * step.surprise).sum());
        memorize(state_grad, step.key.unit, -value_grad);

        const double log_decay_grad = sum_over(
            op.key_size, [&](int64_t i) { return (state_grad[i] * step.decayed[i]).sum(); });
        add_to(alpha, token, head, -log_decay_grad * step.rate / (1 + std::exp(-step.alpha)));
        add_to(log_rate, token, head, log_decay_grad * step.log_decay);
        for (Numbers& row : state_grad) row *= std::exp(step.log_decay);
      }
    }
  }
  copy_on_host(query, grads.query);
  copy_on_host(key, grads.key);
  copy_on_host(value, grads.value);
  copy_on_host(alpha, grads.alpha);
  SumRows{log_rate, log_rate_grad}.reference();
  SumRows{alpha, alpha_bias_grad}.reference();
}

Check DeltaRule::check() { return {"delta rule", check_delta_rule}; }

}  // namespace bevatron
