#pragma once

#include "backend/cuda/kernels/access.h"
#include "backend/cuda/kernels/team.h"

// Kernels over the rows and columns of activations. A team passes over its row several times; all
// passes but the first find it in the cache.

namespace bevatron::cuda::kernels {

struct NormSettings {
  explicit NormSettings(const NormOptions& options)
      : centered(options.kind == NormKind::layer),
        epsilon(static_cast<float>(options.epsilon)),
        gain_offset(options.zero_centered ? 1.0F : 0.0F) {}

  bool centered;
  float epsilon;
  float gain_offset;
};

/// x - mean, and zeros past the end of the row.
template <class Access>
BEVATRON_ANYWHERE Chunk load_centered(const View& x, int64_t row, int64_t col, float mean) {
  return first_of(Access::load(x, row, col) - mean, Access::left(x, col), 0);
}

struct Norm {
  NormSettings settings;
  View x;
  View gain;
  View bias;
  View out;

  Extent extent() const { return x.extent(); }
  DType packing() const { return packing_of({x, gain, bias, out}); }

  template <class Access, class Team>
  BEVATRON_ANYWHERE void on(Access, const Team& team, int64_t row) const {
    const int64_t chunks = chunks_in(x.cols);
    const auto width = static_cast<float>(x.cols);
    const auto sum = [&](int64_t i) { return sum_of(Access::load(x, row, i * kChunk)); };
    const float mean = settings.centered ? team_sum(team, chunks, sum) / width : 0;
    const float squares = team_sum(team, chunks, [&](int64_t i) {
      const Chunk centered = load_centered<Access>(x, row, i * kChunk, mean);
      return sum_of(centered * centered);
    });
    const float scale = 1 / sqrtf(squares / width + settings.epsilon);
    team.each(chunks, [&](int64_t i) {
      const int64_t col = i * kChunk;
      const Chunk normal = (Access::load(x, row, col) - mean) * scale;
      const Chunk gains = Access::load(gain, 0, col) + settings.gain_offset;
      Access::store(out, row, col, normal * gains + load_or_zeros<Access>(bias, 0, col));
    });
  }
};

/// The first of the backward pass's two kernels: a row's moments, and the two means that its
/// gradient needs.
struct NormBackwardRows {
  NormSettings settings;
  View x;
  View gain;
  View out_grad;
  View sums;  ///< fp32 [rows, 4]: mean, scale, mean of g, mean of g * normal; g = out_grad * gain.

  Extent extent() const { return x.extent(); }
  DType packing() const { return packing_of({x, gain, out_grad}); }

  template <class Access, class Team>
  BEVATRON_ANYWHERE void on(Access, const Team& team, int64_t row) const {
    const int64_t chunks = chunks_in(x.cols);
    const auto width = static_cast<float>(x.cols);
    const auto grad = [&](int64_t col) {
      return Access::load(out_grad, row, col) * (Access::load(gain, 0, col) + settings.gain_offset);
    };
    const auto plain_sums = [&](int64_t i) {
      return SumPair{sum_of(Access::load(x, row, i * kChunk)), sum_of(grad(i * kChunk))};
    };
    const SumPair plain = settings.centered ? team_sum(team, chunks, plain_sums) : SumPair{};
    const float mean = plain.first / width;
    const SumPair products = team_sum(team, chunks, [&](int64_t i) {
      const Chunk centered = load_centered<Access>(x, row, i * kChunk, mean);
      return SumPair{sum_of(centered * centered), sum_of(centered * grad(i * kChunk))};
    });
    const float scale = 1 / sqrtf(products.first / width + settings.epsilon);
    team.once([&] {
      *sums.at<float4>(row) = {mean, scale, plain.second / width, products.second * scale / width};
    });
  }
};

/// Sums over rows are taken in strips of this many, which SumStrips then adds up.
inline constexpr int kStripRows = 16;

BEVATRON_ANYWHERE int64_t strips_in(int64_t rows) { return (rows + kStripRows - 1) / kStripRows; }

/// Calls visit(row) for the rows of a strip of `x`, in order.
template <class Visit>
BEVATRON_ANYWHERE void for_strip(const View& x, int64_t strip, const Visit& visit) {
  const int64_t first = strip * kStripRows;
  const auto count = static_cast<int>(smaller(x.rows - first, kStripRows));
  for (int i = 0; i < count; ++i) visit(first + i);
}

/// The second: the gradient of x, and each strip's share of the parameters' gradients.
struct NormBackwardStrips {
  NormSettings settings;
  View x;
  View gain;
  View out_grad;
  View addend;
  View sums;
  View x_grad;
  View gain_strips;  ///< fp32 [strips, cols]; either may be absent.
  View bias_strips;

  Extent extent() const { return {strips_in(x.rows), chunks_in(x.cols)}; }
  DType packing() const { return packing_of({x, gain, out_grad, addend, x_grad}); }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t strip, int64_t chunk) const {
    const int64_t col = chunk * kChunk;
    const Chunk gains = Access::load(gain, 0, col) + settings.gain_offset;
    Chunk gain_sum{};
    Chunk bias_sum{};
    for_strip(x, strip, [&](int64_t row) {
      const auto [mean, scale, mean_grad, aligned] = *sums.at<float4>(row);
      const Chunk grad = Access::load(out_grad, row, col);
      const Chunk input = Access::load(x, row, col);
      const Chunk earlier = load_or_zeros<Access>(addend, row, col);
      const Chunk normal = (input - mean) * scale;
      Access::store(x_grad, row, col,
                    (grad * gains - mean_grad - normal * aligned) * scale + earlier);
      gain_sum = gain_sum + grad * normal;
      bias_sum = bias_sum + grad;
    });
    if (gain_strips) Floats::store(gain_strips, strip, col, gain_sum);
    if (bias_strips) Floats::store(bias_strips, strip, col, bias_sum);
  }
};

struct SumRows {
  View x;
  View strips;

  Extent extent() const { return strips.extent(); }
  DType packing() const { return packing_of({x}); }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t strip, int64_t chunk) const {
    Chunk sum{};
    for_strip(x, strip, [&](int64_t row) { sum = sum + Access::load(x, row, chunk * kChunk); });
    Floats::store(strips, strip, chunk * kChunk, sum);
  }
};

/// A team for each chunk of columns, whose lanes share out the strips.
struct SumStrips {
  View strips;
  View sum;
  bool accumulate;

  Extent extent() const { return {chunks_in(sum.cols), strips.rows}; }

  template <class Access, class Team>
  BEVATRON_ANYWHERE void on(Access, const Team& team, int64_t chunk) const {
    const int64_t col = chunk * kChunk;
    const Chunk total = team_sum(team, strips.rows,
                                 [&](int64_t strip) { return Floats::load(strips, strip, col); });
    team.once([&] {
      Floats::store(sum, 0, col, accumulate ? Floats::load(sum, 0, col) + total : total);
    });
  }
};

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
