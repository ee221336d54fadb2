#pragma once

#include "backend/cuda/kernels/fp8.h"

namespace bevatron::cuda::kernels {

/// A team for each span of one long row.
struct LargestMagnitude {
  static constexpr int64_t kSpan = 8192;

  View x;
  float* largest;

  Extent extent() const { return {(x.cols + kSpan - 1) / kSpan, kSpan / kChunk}; }

  template <class Access, class Team>
  BEVATRON_ANYWHERE void on(Access, const Team& team, int64_t span) const {
    const int64_t first = span * kSpan;
    const float found = team_max(team, chunks_in(smaller(x.cols - first, kSpan)), [&](int64_t i) {
      const Chunk values = Floats::load(x, 0, first + i * kChunk);
      return fmaxf(0, max_of(chunk_of([&](int j) { return fabsf(values[j]); })));
    });
    team.once([&] { raise_to(largest, found); });
  }
};

struct PackScaled {
  View wide;
  View packed;
  const float* largest;
  int top_exponent;
  float floor;
  bool unpack;

  Extent extent() const { return wide.extent(); }

  BEVATRON_ANYWHERE int shift() const {
    constexpr int kMax = bevatron::PackScaled::kMaxShift;
    int exponent = 0;
    if (frexpf(*largest, &exponent) == 0.5F) --exponent;
    const int wanted = top_exponent - exponent;
    return wanted < -kMax ? -kMax : static_cast<int>(smaller(wanted, kMax));
  }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t row, int64_t chunk) const {
    const int64_t col = chunk * kChunk;
    const float factor = ldexpf(1, unpack ? -shift() : shift());
    if (unpack) {
      const auto value = [&](int i) {
        return col + i < packed.cols ? any_element(packed, row, col + i) * factor : 0.0F;
      };
      return Floats::store(wide, row, col, chunk_of(value));
    }
    const Chunk values = Floats::load(wide, row, col);
    const Chunk scaled = chunk_of([&](int i) {
      return values[i] > 0 ? fmaxf(values[i] * factor, floor) : values[i] * factor;
    });
    if (packed.dtype == DType::f16) return General::store(packed, row, col, scaled);
    store_fp8(packed, row, col, fp8_codes(scaled, packed.dtype));
  }
};

struct SplitFloats {
  View whole;
  View high;
  View low;
  bool join;

  Extent extent() const { return whole.extent(); }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t row, int64_t chunk) const {
    using Op = bevatron::SplitFloats;
    for (int64_t col = chunk * kChunk; col < smaller((chunk + 1) * kChunk, whole.cols); ++col) {
      uint32_t& bits = *whole.at<uint32_t>(row, col);
      if (join) {
        bits = Op::joined(*high.at<uint16_t>(row, col), *low.at<uint16_t>(row, col));
      } else {
        *high.at<uint16_t>(row, col) = Op::high_of(bits);
        *low.at<uint16_t>(row, col) = bits & 0xFFFF;
      }
    }
  }
};

}  // namespace bevatron::cuda::kernels
