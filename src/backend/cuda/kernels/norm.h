#pragma once

#include "backend/cuda/kernels/strips.h"

// LayerNorm and RMSNorm. Where a team passes over its row several times, all passes but the first
// find it in the cache. A row may hold several runs that are normed apart, such as heads: the views
// are then those of the first run, and the work of each row or strip is repeated for every run.

namespace bevatron::cuda::kernels {

struct NormSettings {
  NormSettings(const NormOptions& options, int64_t runs_in_row)
      : runs(static_cast<uint32_t>(runs_in_row)),
        centered(options.kind == NormKind::layer),
        epsilon(static_cast<float>(options.epsilon)),
        gain_offset(options.zero_centered ? 1.0F : 0.0F) {}

  // Rows times runs stay below 2^32, and 32-bit division is much quicker.
  BEVATRON_ANYWHERE int64_t row_of(int64_t place) const {
    return static_cast<uint32_t>(place) / runs;
  }
  BEVATRON_ANYWHERE int64_t run_of(int64_t place) const {
    return static_cast<uint32_t>(place) % runs;
  }

  uint32_t runs;
  bool centered;
  float epsilon;
  float gain_offset;
};

/// The widest rows of which a team's lanes can each hold a chunk.
inline constexpr int64_t kWidestHeld = int64_t{kLargestTeam} * kChunk;

// The backward pass may give the forward pass's values again. So both use teams of one size, and
// these functions, which leave the compiler no choice of what to fuse.

/// The chunks of a norm's extent.
inline int64_t norm_team(int64_t width) {
  return width <= kWidestHeld ? lane_each(chunks_in(width)) : chunks_in(width);
}

BEVATRON_ANYWHERE float sum_of_squares(const Chunk& x) {
  float sum = 0;
  BEVATRON_UNROLL
  for (const float value : x.values) sum = fmaf(value, value, sum);
  return sum;
}

BEVATRON_ANYWHERE float norm_scale(float squares, int64_t width, float epsilon) {
  return 1 / sqrtf(squares / static_cast<float>(width) + epsilon);
}

BEVATRON_ANYWHERE Chunk norm_output(const Chunk& normal, const Chunk& gains, const Chunk& biases) {
  return chunk_of([&](int i) { return fmaf(normal[i], gains[i], biases[i]); });
}

struct Norm {
  NormSettings settings;
  View x;
  View gain;
  View bias;
  View out;

  Extent extent() const { return {x.rows * settings.runs, norm_team(x.cols)}; }
  DType packing() const { return packing_of({x, gain, bias, out}); }

  template <class Access, class Team>
  BEVATRON_ANYWHERE void on(Access, const Team& team, int64_t place) const {
    const int64_t run = settings.run_of(place);
    Norm{settings, x.moved(run), gain, bias, out.moved(run)}.on_row<Access>(team,
                                                                            settings.row_of(place));
  }

  template <class Access, class Team>
  BEVATRON_ANYWHERE void on_row(const Team& team, int64_t row) const {
    const int64_t chunks = chunks_in(x.cols);
    const auto width = static_cast<float>(x.cols);
    const auto sum = [&](int64_t i) { return sum_of(Access::load(x, row, i * kChunk)); };
    const float mean = settings.centered ? team_sum(team, chunks, sum) / width : 0;
    const float squares = team_sum(team, chunks, [&](int64_t i) {
      const int64_t col = i * kChunk;
      return sum_of_squares(first_of(Access::load(x, row, col) - mean, Access::left(x, col), 0));
    });
    const float scale = norm_scale(squares, x.cols, settings.epsilon);
    team.each(chunks, [&](int64_t i) {
      const int64_t col = i * kChunk;
      const Chunk normal = (Access::load(x, row, col) - mean) * scale;
      const Chunk gains = Access::load(gain, 0, col) + settings.gain_offset;
      Access::store(out, row, col, norm_output(normal, gains, load_or_zeros<Access>(bias, 0, col)));
    });
  }
};

/// What a row's gradient needs to know of the whole row, with g = out_grad * gain.
struct alignas(kAccessBytes) RowMoments {
  float mean;
  float scale;
  float mean_grad;  ///< Of g.
  float aligned;    ///< The mean of g * normal(x).

  /// `x(i)` and `g(i)` give chunks, with zeros past the end of the row.
  template <class Access, class Team, class X, class G>
  static BEVATRON_ANYWHERE RowMoments of(const Team& team, const NormSettings& settings,
                                         const View& rows, const X& x, const G& g) {
    const int64_t chunks = chunks_in(rows.cols);
    const float share = 1 / static_cast<float>(rows.cols);
    const auto plain_sums = [&](int64_t i) { return SumPair{sum_of(x(i)), sum_of(g(i))}; };
    const SumPair plain = settings.centered ? team_sum(team, chunks, plain_sums) : SumPair{};
    const float mean = plain.first / static_cast<float>(rows.cols);
    const SumPair products = team_sum(team, chunks, [&](int64_t i) {
      const Chunk centered = first_of(x(i) - mean, Access::left(rows, i * kChunk), 0);
      return SumPair{sum_of_squares(centered), sum_of(centered * g(i))};
    });
    const float scale = norm_scale(products.first, rows.cols, settings.epsilon);
    return {mean, scale, plain.second * share, products.second * scale * share};
  }
};

/// The operands of the backward pass, and what its kernels do with a chunk of them.
struct NormGradients {
  NormSettings settings;
  View x;
  View gain;
  View out_grad;
  View addend;
  View x_grad;
  View gain_strips;  ///< fp32 [strips * runs, cols]; these and the rest may be absent.
  View bias_strips;
  View addend_strips;
  View out;
  View bias;

  struct Inputs {
    Chunk x;
    Chunk out_grad;
    Chunk addend;
  };

  /// One chunk of columns, on its way down a strip.
  struct Columns {
    Chunk gains;
    Chunk gain_sum;
    Chunk bias_sum;
    Chunk addend_sum;
  };

  DType packing() const { return packing_of({x, gain, out_grad, addend, x_grad, out, bias}); }

  /// Those of the run that a place of the extent stands for.
  BEVATRON_ANYWHERE NormGradients run_at(int64_t place) const {
    const int64_t run = settings.run_of(place);
    return {settings,          x.moved(run),      gain,        out_grad.moved(run),
            addend.moved(run), x_grad.moved(run), gain_strips, bias_strips,
            addend_strips,     out.moved(run),    bias};
  }

  template <class Access>
  BEVATRON_ANYWHERE Columns start(int64_t col) const {
    return {Access::load(gain, 0, col) + settings.gain_offset, {}, {}, {}};
  }

  template <class Access>
  BEVATRON_ANYWHERE Inputs load(int64_t row, int64_t col) const {
    return {Access::load(x, row, col), Access::load(out_grad, row, col),
            load_or_zeros<Access>(addend, row, col)};
  }

  template <class Access>
  BEVATRON_ANYWHERE void advance(Columns& columns, const Inputs& in, const RowMoments& moments,
                                 int64_t row, int64_t col) const {
    const Chunk normal = (in.x - moments.mean) * moments.scale;
    const Chunk grad = in.out_grad * columns.gains - moments.mean_grad - normal * moments.aligned;
    Access::store(x_grad, row, col, grad * moments.scale + in.addend);
    columns.gain_sum = columns.gain_sum + in.out_grad * normal;
    columns.bias_sum = columns.bias_sum + in.out_grad;
    columns.addend_sum = columns.addend_sum + in.addend;
    if (!out) return;
    Access::store(out, row, col,
                  norm_output(normal, columns.gains, load_or_zeros<Access>(bias, 0, col)));
  }

  BEVATRON_ANYWHERE void finish(const Columns& columns, int64_t strip, int64_t col) const {
    if (gain_strips) Floats::store(gain_strips, strip, col, columns.gain_sum);
    if (bias_strips) Floats::store(bias_strips, strip, col, columns.bias_sum);
    if (addend_strips) Floats::store(addend_strips, strip, col, columns.addend_sum);
  }
};

/// The backward pass in one reading of its operands, for rows that a team can hold.
struct NormBackwardOnce : NormGradients {
  Extent extent() const { return {strips_in(x.rows) * settings.runs, norm_team(x.cols)}; }

  template <class Access, class Team>
  BEVATRON_ANYWHERE void on(Access, const Team& team, int64_t place) const {
    const NormGradients run = run_at(place);
    const int64_t chunks = chunks_in(x.cols);
    auto columns = team.hold(chunks, [&](int64_t i) { return start<Access>(i * kChunk); });
    for_strip(x, settings.row_of(place), [&](int64_t row) {
      auto in = team.hold(chunks, [&](int64_t i) { return run.load<Access>(row, i * kChunk); });
      const RowMoments moments = RowMoments::of<Access>(
          team, settings, x, [&](int64_t i) { return in[i].x; },
          [&](int64_t i) { return in[i].out_grad * columns[i].gains; });
      team.each(chunks, [&](int64_t i) {
        run.advance<Access>(columns[i], in[i], moments, row, i * kChunk);
      });
    });
    team.each(chunks, [&](int64_t i) { finish(columns[i], place, i * kChunk); });
  }
};

/// Wider rows take two kernels. The first finds their moments.
struct NormBackwardRows : NormGradients {
  RowMoments* moments;  ///< [rows * runs]

  Extent extent() const { return {x.rows * settings.runs, norm_team(x.cols)}; }

  template <class Access, class Team>
  BEVATRON_ANYWHERE void on(Access, const Team& team, int64_t place) const {
    const NormGradients run = run_at(place);
    const int64_t row = settings.row_of(place);
    const RowMoments found = RowMoments::of<Access>(
        team, settings, x, [&](int64_t i) { return Access::load(run.x, row, i * kChunk); },
        [&](int64_t i) {
          return Access::load(run.out_grad, row, i * kChunk) * start<Access>(i * kChunk).gains;
        });
    team.once([&] { moments[place] = found; });
  }
};

struct NormBackwardStrips : NormGradients {
  const RowMoments* moments;

  Extent extent() const { return {strips_in(x.rows) * settings.runs, chunks_in(x.cols)}; }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t place, int64_t chunk) const {
    const NormGradients run = run_at(place);
    const RowMoments* of_run = moments + settings.run_of(place);
    const int64_t col = chunk * kChunk;
    Columns columns = start<Access>(col);
    for_strip(x, settings.row_of(place), [&](int64_t row) {
      run.advance<Access>(columns, run.load<Access>(row, col),
                          RowMoments(of_run[row * settings.runs]), row, col);
    });
    finish(columns, place, col);
  }
};

}  // namespace bevatron::cuda::kernels
