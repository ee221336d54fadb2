#pragma once

#include "backend/cuda/kernels/access.h"
#include "backend/cuda/kernels/team.h"

// Sums over rows, in a fixed order and without atomics.

namespace bevatron::cuda::kernels {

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

/// The sums of up to three sets of strips, all of one shape. There is a team for each chunk of
/// each, whose lanes share out the strips.
struct SumStrips {
  struct Job {
    View strips;
    View sum;
    bool accumulate = false;
  };

  Job jobs[3];
  int64_t count = 0;

  Extent extent() const { return {count * chunks_in(jobs[0].sum.cols), jobs[0].strips.rows}; }

  template <class Access, class Team>
  BEVATRON_ANYWHERE void on(Access, const Team& team, int64_t place) const {
    const int64_t chunks = chunks_in(jobs[0].sum.cols);
    const Job& job = jobs[place / chunks];
    const int64_t col = place % chunks * kChunk;
    const Chunk total = team_sum(
        team, job.strips.rows, [&](int64_t strip) { return Floats::load(job.strips, strip, col); });
    team.once([&] {
      Floats::store(job.sum, 0, col,
                    job.accumulate ? Floats::load(job.sum, 0, col) + total : total);
    });
  }
};

}  // namespace bevatron::cuda::kernels
