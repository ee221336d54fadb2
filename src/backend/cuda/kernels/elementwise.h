#pragma once

#include "backend/cuda/kernels/strips.h"

// Kernels in which each element, or each pair, stands alone.

namespace bevatron::cuda::kernels {

/// Copies elements of any type, or zeroes them where `from` is absent. Here a view's `cols` counts
/// bytes, and a chunk is one widest access.
struct MoveBytes {
  View from;
  View to;

  Extent extent() const { return {to.rows, (to.cols + kAccessBytes - 1) / kAccessBytes}; }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t row, int64_t chunk) const {
    const int64_t col = chunk * kAccessBytes;
    const uint8_t* source = from ? from.at<uint8_t>(row, col) : nullptr;
    auto* target = to.at<uint8_t>(row, col);
    const int64_t count = smaller(to.cols - col, kAccessBytes);
    if (count == kAccessBytes && is_aligned(source) && is_aligned(target)) {
      return store_words(target, from ? load_words(source) : Words{});
    }
    for (int i = 0; i < count; ++i) target[i] = from ? source[i] : 0;
  }
};

struct Fill {
  View out;
  float value;

  Extent extent() const { return out.extent(); }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t row, int64_t chunk) const {
    Access::store(out, row, chunk * kChunk, repeated(value));
  }
};

struct FillNormal {
  View out;
  RandomKey key;
  float deviation;
  int64_t first_row;
  int64_t first_col;

  Extent extent() const { return out.extent(); }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t row, int64_t chunk) const {
    const RandomKey stream = key.with(first_row + row);
    const int64_t col = chunk * kChunk;
    const auto normal = [&](int i) {
      const auto uniform = [&](int half) {
        const auto index = static_cast<uint32_t>(2 * (first_col + col + i) + half);
        return static_cast<float>((random_bits(stream, index) >> 8) + 1) * 0x1p-24F;
      };
      return deviation * sqrtf(-2 * logf(uniform(0))) * cos_of_turns(uniform(1));
    };
    Access::store(out, row, col, chunk_of(normal));
  }

  static BEVATRON_ANYWHERE float cos_of_turns(float turns) {
#ifdef __CUDA_ARCH__
    return cospif(2 * turns);
#else
    return static_cast<float>(std::cos(2 * M_PI * turns));
#endif
  }
};

/// out = residual + factor dropout(x / (scales[0] scales[1]) + bias); at its simplest, a cast.
struct DropoutAdd {
  View x;
  View bias;
  View residual;
  DropoutMask dropout;
  View out;
  const float* scales[2] = {};
  float factor = 1;
  int64_t first_col = 0;

  Extent extent() const { return out.extent(); }
  DType packing() const { return packing_of({x, bias, residual, out}); }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t row, int64_t chunk) const {
    store<Access>(row, chunk * kChunk);
  }

  /// Returns what it stores.
  template <class Access>
  BEVATRON_ANYWHERE Chunk store(int64_t row, int64_t col) const {
    Chunk value = Access::load(x, row, col);
    const Chunk kept = load_or_zeros<Access>(residual, row, col);
    if (scales[0] != nullptr) value = value * (1 / *scales[0]) * (1 / *scales[1]);
    if (bias) value = value + Access::load(bias, 0, col);
    if (dropout) value = value * dropout.factors(dropout.stream(row), first_col + col);
    value = value * factor;
    if (residual) value = kept + value;
    Access::store(out, row, col, value);
    return value;
  }
};

/// The same down a strip, whose rows it also sums.
struct DropoutAddStrips {
  DropoutAdd each;
  View strips;

  Extent extent() const { return strips.extent(); }
  DType packing() const { return each.packing(); }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t strip, int64_t chunk) const {
    const int64_t col = chunk * kChunk;
    Chunk sum{};
    for_strip(each.out, strip, [&](int64_t row) { sum = sum + each.store<Access>(row, col); });
    Floats::store(strips, strip, col, sum);
  }
};

/// x sigmoid(u), given u and its slope.
BEVATRON_ANYWHERE Activated gated_by_sigmoid(const Chunk& x, const Chunk& u, const Chunk& u_slope) {
  const Chunk gate = chunk_of([&](int i) { return sigmoid(u[i]); });
  return {x * gate, gate + x * gate * (repeated(1) - gate) * u_slope};
}

/// For a kind that is not gated.
BEVATRON_ANYWHERE Activated activate(Activation kind, const Chunk& x) {
  switch (kind) {
    case Activation::gelu_tanh: {
      constexpr float kLinear = 1.5957691216F;  // 2 sqrt(2 / pi), as 1 + tanh u = 2 sigmoid(2 u).
      constexpr float kCubic = 0.044715F * kLinear;
      const Chunk square = x * x;
      // Fused by hand, so that each kernel that has this gives the same bits.
      const Chunk inner = chunk_of([&](int i) { return fmaf(square[i], kCubic, kLinear); });
      return gated_by_sigmoid(x, x * inner, square * (3 * kCubic) + kLinear);
    }
    case Activation::gelu_erf: {
      const Chunk below =
          chunk_of([&](int i) { return fmaf(0.5F, erff(x[i] * 0.70710678F), 0.5F); });
      const Chunk bell = chunk_of([&](int i) { return quick_exp(-0.5F * x[i] * x[i]); });
      return {x * below, below + x * bell * 0.39894228F};
    }
    case Activation::squared_relu: {
      const Chunk positive = chunk_of([&](int i) { return x[i] < 0 ? 0.0F : x[i]; });
      return {positive * positive, positive * 2};
    }
    case Activation::quick_gelu: return gated_by_sigmoid(x, x * 1.702F, repeated(1.702F));
    case Activation::relu:
      return {chunk_of([&](int i) { return x[i] < 0 ? 0.0F : x[i]; }),
              chunk_of([&](int i) { return x[i] > 0 ? 1.0F : 0.0F; })};
    case Activation::sigmoid: {
      const Chunk value = chunk_of([&](int i) { return sigmoid(x[i]); });
      return {value, value - value * value};
    }
    default: return gated_by_sigmoid(x, x, repeated(1));
  }
}

/// GateLimits as a kernel sees them.
struct Limits {
  explicit Limits(const GateLimits& limits)
      : bound(limits.clamp > 0 ? static_cast<float>(limits.clamp) : INFINITY),
        offset(static_cast<float>(limits.offset)) {}

  BEVATRON_ANYWHERE Chunk gate(const Chunk& x) const {
    return chunk_of([&](int i) { return x[i] > bound ? bound : x[i]; });
  }
  BEVATRON_ANYWHERE Chunk up(const Chunk& x) const {
    return chunk_of(
        [&](int i) { return (fabsf(x[i]) > bound ? copysignf(bound, x[i]) : x[i]) + offset; });
  }

  float bound;
  float offset;
};

/// out = f(x), times `up` and the row's scale if those are present.
struct Activate {
  Activation kind;
  View x;
  View up;
  View out;
  Limits limits;
  const float* row_scales;

  Extent extent() const { return x.extent(); }
  DType packing() const { return packing_of({x, up, out}); }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t row, int64_t chunk) const {
    const int64_t col = chunk * kChunk;
    const Chunk input = Access::load(x, row, col);
    Chunk factor = up ? limits.up(Access::load(up, row, col)) : repeated(1);
    if (row_scales != nullptr) factor = factor * row_scales[row];
    Access::store(out, row, col, activate(kind, limits.gate(input)).value * factor);
  }
};

struct ActivateBackward {
  Activation kind;
  View x;
  View up;
  View out_grad;
  View x_grad;
  View up_grad;
  Limits limits;
  const float* row_scales;
  View out;  ///< Optional.

  struct Gradients {
    Chunk of_x;
    Chunk of_up;
  };

  Extent extent() const { return out_grad.extent(); }
  DType packing() const { return packing_of({x, up, out_grad, x_grad, up_grad, out}); }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t row, int64_t chunk) const {
    store<Access>(row, chunk * kChunk);
  }

  /// Returns what it stores.
  template <class Access>
  BEVATRON_ANYWHERE Gradients store(int64_t row, int64_t col) const {
    const Chunk input = Access::load(x, row, col);
    const float scale = row_scales != nullptr ? row_scales[row] : 1;
    const Chunk grad = Access::load(out_grad, row, col) * scale;
    const Chunk given = up ? Access::load(up, row, col) : repeated(1);
    const Chunk factor = limits.up(given);
    const Activated f = activate(kind, limits.gate(input));
    const Chunk to_x = grad * f.slope * factor;
    const Chunk to_up = grad * f.value;
    const Gradients found{
        chunk_of([&](int i) { return input[i] > limits.bound ? 0 : to_x[i]; }),
        chunk_of([&](int i) { return fabsf(given[i]) > limits.bound ? 0 : to_up[i]; })};
    Access::store(x_grad, row, col, found.of_x);
    if (up) Access::store(up_grad, row, col, found.of_up);
    if (out) Access::store(out, row, col, f.value * (factor * scale));
    return found;
  }
};

/// The same down a strip, whose gradients it also sums.
struct ActivateBackwardStrips {
  ActivateBackward each;
  View x_strips;  ///< Either may be absent.
  View up_strips;

  Extent extent() const { return {strips_in(each.x.rows), chunks_in(each.x.cols)}; }
  DType packing() const { return each.packing(); }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t strip, int64_t chunk) const {
    const int64_t col = chunk * kChunk;
    ActivateBackward::Gradients sums{};
    for_strip(each.x, strip, [&](int64_t row) {
      const ActivateBackward::Gradients found = each.store<Access>(row, col);
      sums = {sums.of_x + found.of_x, sums.of_up + found.of_up};
    });
    if (x_strips) Floats::store(x_strips, strip, col, sums.of_x);
    if (up_strips) Floats::store(up_strips, strip, col, sums.of_up);
  }
};

/// The gradient of Activate's row scales.
struct RowScaleGradient {
  Activation kind;
  View x;
  View up;
  View out_grad;
  Limits limits;
  float* scales_grad;

  Extent extent() const { return x.extent(); }
  DType packing() const { return packing_of({x, up, out_grad}); }

  template <class Access, class Team>
  BEVATRON_ANYWHERE void on(Access, const Team& team, int64_t row) const {
    const float sum = team_sum(team, chunks_in(x.cols), [&](int64_t i) {
      const int64_t col = i * kChunk;
      const Chunk factor = up ? limits.up(Access::load(up, row, col)) : repeated(1);
      const Chunk value = activate(kind, limits.gate(Access::load(x, row, col))).value;
      return sum_of(value * factor * Access::load(out_grad, row, col));
    });
    team.once([&] { scales_grad[row] = sum; });
  }
};

/// A chunk here is eight pairs of one head.
struct Rotate {
  View x;
  const int32_t* positions;
  View table;
  int64_t head_size;
  bool interleaved;
  float sign;  ///< -1 turns back.

  BEVATRON_ANYWHERE int64_t pairs() const { return table.cols / 2; }
  Extent extent() const { return {x.rows, x.cols / head_size * chunks_in(pairs())}; }
  DType packing() const {
    return head_size % kChunk == 0 && pairs() % kChunk == 0 ? packing_of({x}) : DType::f32;
  }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t row, int64_t chunk) const {
    const auto per_head = static_cast<uint32_t>(chunks_in(pairs()));
    const int64_t head = static_cast<uint32_t>(chunk) / per_head * head_size;
    const int64_t pair = int64_t{static_cast<uint32_t>(chunk) % per_head} * kChunk;
    const int64_t count = smaller(pairs() - pair, kChunk);

    // The pairs lie in two chunks of memory: mixed and adjacent, or apart with one member in each.
    const int64_t low_col = head + (interleaved ? 2 * pair : pair);
    const int64_t high_col = low_col + (interleaved ? kChunk : pairs());
    const int64_t low_count = interleaved ? 2 * count : count;
    const int64_t high_count = interleaved ? 2 * count - kChunk : count;
    Chunk low = Access::load(x, row, low_col, low_count);
    Chunk high = Access::load(x, row, high_col, high_count);
    const Chunk cos = Floats::load(table, positions[row], pair, count);
    const Chunk sin = Floats::load(table, positions[row], pairs() + pair, count) * sign;
    if (interleaved) {
      low = turn_adjacent<0>(low, cos, sin);
      high = turn_adjacent<kChunk / 2>(high, cos, sin);
    } else {
      const Chunk first = low;
      low = first * cos - high * sin;
      high = high * cos + first * sin;
    }
    Access::store(x, row, low_col, low, low_count);
    Access::store(x, row, high_col, high, high_count);
  }

  template <int FirstPair>
  static BEVATRON_ANYWHERE Chunk turn_adjacent(const Chunk& v, const Chunk& cos, const Chunk& sin) {
    return chunk_of([&](int i) {
      const int pair = FirstPair + i / 2;
      return v[i] * cos[pair] + (i % 2 == 0 ? -v[i ^ 1] : v[i ^ 1]) * sin[pair];
    });
  }
};

}  // namespace bevatron::cuda::kernels
