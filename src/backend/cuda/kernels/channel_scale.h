#pragma once

#include "backend/cuda/kernels/strips.h"

namespace bevatron::cuda::kernels {

struct DotRows {
  View a;
  View b;
  View gain;
  View out;

  Extent extent() const { return a.extent(); }
  DType packing() const { return packing_of({a, b, gain}); }

  template <class Access, class Team>
  BEVATRON_ANYWHERE void on(Access, const Team& team, int64_t row) const {
    const float dot = team_sum(team, chunks_in(a.cols), [&](int64_t i) {
      const Chunk product = Access::load(a, row, i * kChunk) * Access::load(b, row, i * kChunk);
      return sum_of(gain ? product * Access::load(gain, 0, i * kChunk) : product);
    });
    team.once([&] { *out.at<float>(row) = dot; });
  }
};

/// A RowNorm as a kernel sees it.
struct RowFactor {
  explicit RowFactor(const RowNorm& norm)
      : squares(norm.squares),
        width(static_cast<float>(norm.width)),
        epsilon(static_cast<float>(norm.epsilon)) {}

  BEVATRON_ANYWHERE float of(int64_t row) const {
    return squares ? 1 / sqrtf(*squares.at<float>(row) / width + epsilon) : 1;
  }

  View squares;
  float width;
  float epsilon;
};

/// The gain may be of another type than x.
struct ScaleChannels {
  View x;
  View gain;
  RowFactor factor;
  View addend;
  View out;

  Extent extent() const { return x.extent(); }
  DType packing() const { return packing_of({x, addend, out}); }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t row, int64_t chunk) const {
    const int64_t col = chunk * kChunk;
    const Chunk input = Access::load(x, row, col);
    const Chunk earlier = load_or_zeros<Access>(addend, row, col);
    Access::store(out, row, col, input * factor.of(row) * General::load(gain, 0, col) + earlier);
  }
};

struct ScaleChannelsBackward {
  View x;
  View gain;
  RowFactor factor;
  View out_grad;
  View dots;
  View x_grad;
  View gain_strips;

  Extent extent() const { return {strips_in(x.rows), chunks_in(x.cols)}; }
  DType packing() const { return packing_of({x, out_grad, x_grad}); }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t strip, int64_t chunk) const {
    const int64_t col = chunk * kChunk;
    const Chunk gains = General::load(gain, 0, col);
    Chunk gain_sum{};
    for_strip(x, strip, [&](int64_t row) {
      const Chunk input = Access::load(x, row, col);
      const Chunk grad = Access::load(out_grad, row, col);
      const float f = factor.of(row);
      const float pull = dots ? f * f * *dots.at<float>(row) / factor.width : 0;
      Access::store(x_grad, row, col, (gains * grad - input * pull) * f);
      gain_sum = gain_sum + grad * input * f;
    });
    if (gain_strips) Floats::store(gain_strips, strip, col, gain_sum);
  }
};

}  // namespace bevatron::cuda::kernels
