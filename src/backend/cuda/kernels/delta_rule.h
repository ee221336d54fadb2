#pragma once

#include "backend/cuda/kernels/strips.h"

// The delta rule as a recurrence whose states stay in registers. A chunk of a state's columns
// depends on no other, so a team takes one through a segment, with a lane for each row. Once what
// the tokens write is known, so does each row, and the gradients by key need no team.

namespace bevatron::cuda::kernels {

struct DeltaSizes {
  int64_t heads;
  int64_t heads_per_key;
  int64_t key_size;
  int64_t value_size;

  BEVATRON_ANYWHERE int64_t key_heads() const { return heads / heads_per_key; }
  BEVATRON_ANYWHERE float query_length() const { return 1 / sqrtf(static_cast<float>(key_size)); }
  BEVATRON_ANYWHERE int64_t mark_row(int64_t token, int64_t head, int64_t i) const {
    return DeltaRule::mark_index(token, head, heads) * key_size + i;
  }
};

/// What a token does to one head.
struct TokenGates {
  float beta;
  float decay;
  float log_decay;
  float slope;  ///< Of log_decay by alpha.
};

struct DeltaGates {
  View beta;
  View alpha;
  View log_rate;
  View alpha_bias;
  TokenGates* out;  ///< [tokens, heads]

  Extent extent() const { return {beta.rows, beta.cols}; }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t token, int64_t head) const {
    const float rate = expf(General::element(log_rate, 0, head));
    const float x = General::element(alpha, token, head) + General::element(alpha_bias, 0, head);
    const float log_decay = -rate * ((x < 0 ? 0 : x) + log1pf(expf(-fabsf(x))));
    out[token * beta.cols + head] = {sigmoid(General::element(beta, token, head)), expf(log_decay),
                                     log_decay, -rate * sigmoid(x)};
  }
};

/// Scales each head of x to `length`. With `head_grads`, which has the gradient of that for each of
/// the value heads that share one, `out` gets the gradient of x instead.
struct DeltaDirections {
  DeltaSizes sizes;
  View x;
  float length;
  View head_grads;
  View out;

  Extent extent() const { return {x.rows * sizes.key_heads(), chunks_in(sizes.key_size)}; }

  template <class Access, class Team>
  BEVATRON_ANYWHERE void on(Access, const Team& team, int64_t row) const {
    const int64_t token = row / sizes.key_heads();
    const int64_t key_head = row % sizes.key_heads();
    const int64_t size = sizes.key_size;
    const auto load = [&](const View& view, int64_t head, int64_t i) {
      return Access::load(view, token, head * size + i * kChunk, size - i * kChunk);
    };
    const auto grad = [&](int64_t i) {
      Chunk sum{};
      for (int64_t h = 0; head_grads && h < sizes.heads_per_key; ++h) {
        sum = sum + load(head_grads, key_head * sizes.heads_per_key + h, i);
      }
      return sum;
    };
    const SumPair sums = team_sum(team, chunks_in(size), [&](int64_t i) {
      const Chunk values = load(x, key_head, i);
      return SumPair{sum_of(values * values), sum_of(values * grad(i))};
    });
    const float square = sums.first + static_cast<float>(DeltaRule::kLengthEpsilon);
    team.each(chunks_in(size), [&](int64_t i) {
      Chunk values = load(x, key_head, i);
      if (head_grads) values = grad(i) - values * (sums.second / square);
      Access::store(out, token, key_head * size + i * kChunk, values * (length / sqrtf(square)),
                    size - i * kChunk);
    });
  }
};

/// What the two kernels above have made of a DeltaRule's inputs.
struct DeltaTokens {
  DeltaSizes sizes;
  View queries;
  View keys;
  const TokenGates* all_gates;
  const int32_t* offsets;
  int64_t segments;

  BEVATRON_ANYWHERE const TokenGates& gates(int64_t token, int64_t head) const {
    return all_gates[token * sizes.heads + head];
  }
  BEVATRON_ANYWHERE float query(int64_t token, int64_t head, int64_t i) const {
    return *queries.at<float>(token, head / sizes.heads_per_key * sizes.key_size + i);
  }
  BEVATRON_ANYWHERE float key(int64_t token, int64_t head, int64_t i) const {
    return *keys.at<float>(token, head / sizes.heads_per_key * sizes.key_size + i);
  }
  /// A team for each chunk of the columns of each state.
  Extent columns() const {
    return {segments * sizes.heads * chunks_in(sizes.value_size), lane_each(sizes.key_size)};
  }
};

/// One chunk of a head's value columns.
struct ValueColumns {
  BEVATRON_ANYWHERE ValueColumns(const DeltaSizes& sizes, int64_t of_head, int64_t chunk)
      : head(of_head),
        in_head(chunk * kChunk),
        col(head * sizes.value_size + in_head),
        left(sizes.value_size - in_head) {}

  BEVATRON_ANYWHERE Chunk load(const View& view, int64_t token) const {
    return General::load(view, token, col, left);
  }
  BEVATRON_ANYWHERE void store(const View& view, int64_t token, const Chunk& chunk) const {
    General::store(view, token, col, chunk, left);
  }

  int64_t head, in_head, col, left;
};

/// Each of the four results is optional.
struct DeltaScan {
  DeltaTokens in;
  View values;
  View out;
  View written;  ///< beta (v - S^T k)
  View marks;
  View states;

  Extent extent() const { return in.columns(); }

  template <class Access, class Team>
  BEVATRON_ANYWHERE void on(Access, const Team& team, int64_t row) const {
    const DeltaSizes& sizes = in.sizes;
    const int64_t rows = sizes.key_size;
    const int64_t index = row / chunks_in(sizes.value_size);
    const ValueColumns own(sizes, index % sizes.heads, row % chunks_in(sizes.value_size));
    const int64_t first = in.offsets[index / sizes.heads];
    const int64_t end = in.offsets[index / sizes.heads + 1];
    auto state = team.hold(rows, [&](int64_t i) {
      return states ? Floats::load(states, index * rows + i, own.in_head) : Chunk{};
    });
    for (int64_t t = first; t < end; ++t) {
      if (marks && t > first && (t - first) % DeltaRule::kSpan == 0) {
        team.each(rows, [&](int64_t i) {
          Floats::store(marks, sizes.mark_row(t, own.head, i), own.in_head, state[i]);
        });
      }
      const TokenGates gates = in.gates(t, own.head);
      const Chunk recalled =
          team_sum(team, rows, [&](int64_t i) { return state[i] * in.key(t, own.head, i); });
      const Chunk change = (own.load(values, t) - recalled * gates.decay) * gates.beta;
      team.each(rows, [&](int64_t i) {
        state[i] = state[i] * gates.decay + change * in.key(t, own.head, i);
      });
      if (written) team.once([&] { own.store(written, t, change); });
      if (!out) continue;
      const Chunk read =
          team_sum(team, rows, [&](int64_t i) { return state[i] * in.query(t, own.head, i); });
      team.once([&] { own.store(out, t, read); });
    }
    if (!states) return;
    team.each(rows,
              [&](int64_t i) { Floats::store(states, index * rows + i, own.in_head, state[i]); });
  }
};

struct DeltaScanBackward {
  DeltaTokens in;
  View out_grad;
  View written_grad;
  View value_grad;
  View mark_grads;

  Extent extent() const { return in.columns(); }

  template <class Access, class Team>
  BEVATRON_ANYWHERE void on(Access, const Team& team, int64_t row) const {
    const DeltaSizes& sizes = in.sizes;
    const int64_t rows = sizes.key_size;
    const int64_t index = row / chunks_in(sizes.value_size);
    const ValueColumns own(sizes, index % sizes.heads, row % chunks_in(sizes.value_size));
    const int64_t first = in.offsets[index / sizes.heads];
    auto grad = team.hold(rows, [](int64_t) { return Chunk{}; });
    for (int64_t t = in.offsets[index / sizes.heads + 1] - 1; t >= first; --t) {
      const TokenGates gates = in.gates(t, own.head);
      const Chunk of_read = own.load(out_grad, t);
      team.each(rows, [&](int64_t i) { grad[i] = grad[i] + of_read * in.query(t, own.head, i); });
      const Chunk of_change =
          team_sum(team, rows, [&](int64_t i) { return grad[i] * in.key(t, own.head, i); });
      team.once([&] {
        own.store(written_grad, t, of_change);
        own.store(value_grad, t, of_change * gates.beta);
      });
      team.each(rows, [&](int64_t i) {
        grad[i] = (grad[i] - of_change * (gates.beta * in.key(t, own.head, i))) * gates.decay;
        if (t > first && (t - first) % DeltaRule::kSpan == 0) {
          Floats::store(mark_grads, sizes.mark_row(t, own.head, i), own.in_head, grad[i]);
        }
      });
    }
  }
};

struct DeltaSpan {
  int32_t first;
  int32_t end;
  int32_t continues;  ///< Whether a span of its segment comes before it,
  int32_t goes_on;    ///< and whether one comes after it.
};

/// Takes one row of a state and of its gradient back through a span. The decay's gradient needs
/// both at once, so the row is computed again for each token, from the start of a short stretch.
struct DeltaRowGradients {
  static constexpr int64_t kStretch = 16;

  DeltaTokens in;
  const DeltaSpan* spans;
  int64_t span_count;
  View marks;
  View mark_grads;
  View written;
  View written_grad;
  View out_grad;
  View query_grads;  ///< These three are [tokens, heads * key_size].
  View key_grads;
  View decay_grads;

  Extent extent() const { return {span_count * in.sizes.heads, in.sizes.key_size}; }

  BEVATRON_ANYWHERE Chunk advanced(Chunk state, const ValueColumns& own, int64_t i, int64_t first,
                                   int64_t end) const {
    for (int64_t t = first; t < end; ++t) {
      state = state * in.gates(t, own.head).decay + own.load(written, t) * in.key(t, own.head, i);
    }
    return state;
  }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t row, int64_t i) const {
    const DeltaSizes& sizes = in.sizes;
    const DeltaSpan span = spans[row / sizes.heads];
    const int64_t head = row % sizes.heads;
    for (int64_t chunk = 0; chunk < chunks_in(sizes.value_size); ++chunk) {
      const ValueColumns own(sizes, head, chunk);
      const auto marked = [&](const View& view, int32_t exists, int64_t token) {
        return exists != 0 ? Floats::load(view, sizes.mark_row(token, head, i), own.in_head)
                           : Chunk{};
      };
      const Chunk start = marked(marks, span.continues, span.first);
      Chunk grad = marked(mark_grads, span.goes_on, span.end);
      Chunk nearby{};
      for (int64_t t = span.end - 1, stretch = span.end; t >= span.first; --t) {
        if (t < stretch) {
          stretch = t - (t - span.first) % kStretch;
          nearby = advanced(start, own, i, span.first, stretch);
        }
        const auto add = [&](const View& view, const Chunk& terms) {
          float& sum = *view.at<float>(t, head * sizes.key_size + i);
          sum = (chunk > 0 ? sum : 0) + sum_of(terms);
        };
        const TokenGates gates = in.gates(t, head);
        const float key = in.key(t, head, i);
        const Chunk decayed = advanced(nearby, own, i, stretch, t) * gates.decay;
        const Chunk change = own.load(written, t);
        const Chunk of_value = own.load(written_grad, t) * gates.beta;
        const Chunk of_read = own.load(out_grad, t);
        add(query_grads, (decayed + change * key) * of_read);
        grad = grad + of_read * in.query(t, head, i);
        add(key_grads, grad * change - decayed * of_value);
        grad = grad - of_value * key;
        add(decay_grads, grad * decayed);
        grad = grad * gates.decay;
      }
    }
  }
};

/// A team for each token and head.
struct DeltaGateGradients {
  DeltaTokens in;
  View written;
  View written_grad;
  View decay_grads;
  View beta_grad;
  View alpha_grad;
  View terms;  ///< [tokens, 2 * heads]: of the gradients of the log rates, then of alpha's biases.

  Extent extent() const { return {terms.rows * in.sizes.heads, chunks_in(in.sizes.key_size)}; }

  template <class Access, class Team>
  BEVATRON_ANYWHERE void on(Access, const Team& team, int64_t row) const {
    const DeltaSizes& sizes = in.sizes;
    const int64_t token = row / sizes.heads;
    const int64_t head = row % sizes.heads;
    const float of_change = team_sum(team, chunks_in(sizes.value_size), [&](int64_t chunk) {
      const ValueColumns own(sizes, head, chunk);
      return sum_of(own.load(written, token) * own.load(written_grad, token));
    });
    const float of_log_decay = team_sum(team, sizes.key_size, [&](int64_t i) {
      return *decay_grads.at<float>(token, head * sizes.key_size + i);
    });
    team.once([&] {
      const TokenGates gates = in.gates(token, head);
      General::store(beta_grad, token, head, repeated(of_change * (1 - gates.beta)), 1);
      General::store(alpha_grad, token, head, repeated(of_log_decay * gates.slope), 1);
      *terms.at<float>(token, head) = of_log_decay * gates.log_decay;
      *terms.at<float>(token, sizes.heads + head) = of_log_decay * gates.slope;
    });
  }
};

}  // namespace bevatron::cuda::kernels
