#pragma once

#include <cuda_fp8.h>

#include "backend/cuda/kernels/access.h"
#include "backend/cuda/kernels/team.h"

namespace bevatron::cuda::kernels {

BEVATRON_ANYWHERE __nv_fp8_interpretation_t fp8_format(DType dtype) {
  return dtype == DType::e4m3 ? __NV_E4M3 : __NV_E5M2;
}

/// One element of any floating-point type.
BEVATRON_ANYWHERE float any_element(const View& view, int64_t row, int64_t col) {
  if (view.dtype != DType::e4m3 && view.dtype != DType::e5m2) {
    return General::element(view, row, col);
  }
  return __half2float(__nv_cvt_fp8_to_halfraw(*view.at<uint8_t>(row, col), fp8_format(view.dtype)));
}

/// *largest = max(*largest, magnitude), from any number of teams at once. Floats that are not
/// negative order as their bits do, and an integer maximum does not depend on who comes first.
BEVATRON_ANYWHERE void raise_to(float* largest, float magnitude) {
#ifdef __CUDA_ARCH__
  // Atomics on one address take turns, and few teams have anything to add.
  const int bits = __float_as_int(magnitude);
  if (bits > __ldcg(reinterpret_cast<int*>(largest)))
    atomicMax(reinterpret_cast<int*>(largest), bits);
#else
  if (std::bit_cast<int>(magnitude) > std::bit_cast<int>(*largest)) *largest = magnitude;
#endif
}

/// A byte for each value, from the lowest on.
BEVATRON_ANYWHERE uint64_t fp8_codes(const Chunk& values, DType dtype) {
  uint64_t codes = 0;
  BEVATRON_UNROLL
  for (int i = 0; i < kChunk; i += 2) {
    const float2 pair{values[i], values[i + 1]};
    codes |= uint64_t{__nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, fp8_format(dtype))} << (8 * i);
  }
  return codes;
}

/// NaN counts as infinity.
BEVATRON_ANYWHERE float largest_magnitude(const Chunk& values) {
  return max_of(
      chunk_of([&](int i) { return std::isnan(values[i]) ? INFINITY : fabsf(values[i]); }));
}

BEVATRON_ANYWHERE void store_fp8(const View& out, int64_t row, int64_t col, uint64_t codes) {
  auto* target = out.at<uint8_t>(row, col);
  const int64_t count = smaller(out.cols - col, kChunk);
  if (count == kChunk && reinterpret_cast<uintptr_t>(target) % kChunk == 0) {
    *reinterpret_cast<uint64_t*>(target) = codes;
    return;
  }
  for (int i = 0; i < count; ++i) target[i] = static_cast<uint8_t>(codes >> (8 * i));
}

struct Quantize {
  View x;
  const float* scale;  ///< Null stands for 1.
  View out;            ///< Optional.
  float* amax;         ///< Optional.

  Extent extent() const { return x.extent(); }
  DType packing() const { return packing_of({x}); }

  template <class Access, class Team>
  BEVATRON_ANYWHERE void on(Access, const Team& team, int64_t row) const {
    const float factor = scale != nullptr ? *scale : 1;
    const float largest = team_max(team, chunks_in(x.cols), [&](int64_t i) {
      const Chunk values = Access::load(x, row, i * kChunk);
      if (out) store_fp8(out, row, i * kChunk, fp8_codes(values * factor, out.dtype));
      return largest_magnitude(values);
    });
    if (amax != nullptr && x.cols > 0) team.once([&] { raise_to(amax, largest); });
  }
};

/// The first half of RoundToFp8. A chunk here is eight columns of a strip of rows.
struct MeasureFp8Blocks {
  View x;
  View largest;  ///< fp32, with an element for each block, and zeros at first.
  int64_t block_rows;
  int64_t block_cols;
  int64_t strips_per_block;

  Extent extent() const { return {largest.rows * strips_per_block, chunks_in(x.cols)}; }
  DType packing() const { return packing_of({x}); }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t strip, int64_t chunk) const {
    constexpr int64_t kRows = bevatron::RoundToFp8::kStripRows;
    const int64_t col = chunk * kChunk;
    const int64_t band = strip / strips_per_block;
    const int64_t first = band * block_rows + strip % strips_per_block * kRows;
    const int64_t end = smaller(smaller(first + kRows, (band + 1) * block_rows), x.rows);
    Chunk by_column{};
    for (int64_t row = first; row < end; ++row) {
      const Chunk values = Access::load(x, row, col);
      by_column = chunk_of([&](int i) {
        return fmaxf(by_column[i], fabsf(values[i]) < INFINITY ? fabsf(values[i]) : 0.0F);
      });
    }
    if (block_cols % kChunk == 0)
      return raise_to(largest.at<float>(band, col / block_cols), max_of(by_column));
    BEVATRON_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      if (col + i < x.cols) raise_to(largest.at<float>(band, (col + i) / block_cols), by_column[i]);
    }
  }
};

/// The second half.
struct RoundFp8Blocks {
  View x;
  View largest;
  int64_t block_rows;
  int64_t block_cols;
  View out;
  DType format;

  Extent extent() const { return x.extent(); }
  DType packing() const { return packing_of({x, out}); }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t row, int64_t chunk) const {
    const int64_t col = chunk * kChunk;
    const float* band = largest.at<float>(row / block_rows);
    const auto scale_of = [&](int64_t block) {
      return bevatron::RoundToFp8::scale_for(band[smaller(block, largest.cols - 1)], format);
    };
    const Chunk scales =
        block_cols % kChunk == 0 ? repeated(scale_of(col / block_cols)) : chunk_of([&](int i) {
          return scale_of(block_cols == 1 ? col + i : (col + i) / block_cols);
        });
    const Chunk values = Access::load(x, row, col);
    const auto rounded = [&](int i) {
      const __nv_fp8_storage_t code =
          __nv_cvt_float_to_fp8(values[i] * scales[i], __NV_SATFINITE, fp8_format(format));
      const float wide = __half2float(__nv_cvt_fp8_to_halfraw(code, fp8_format(format)));
      return fabsf(values[i]) < INFINITY ? wide / scales[i] : values[i];
    };
    Access::store(out, row, col, chunk_of(rounded));
  }
};

/// From 8 bits to a wider type, which is exact.
struct Widen {
  View x;
  View out;

  Extent extent() const { return x.extent(); }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t row, int64_t chunk) const {
    const int64_t col = chunk * kChunk;
    const auto value = [&](int i) {
      return col + i < x.cols ? any_element(x, row, col + i) : 0.0F;
    };
    Access::store(out, row, col, chunk_of(value));
  }
};

/// out = the transpose of 8-bit x, with zeros in the columns that x has no row for. A chunk here is
/// a square tile, which is turned in registers.
struct TransposeBytes {
  static constexpr int kTile = kAccessBytes;
  /// Neighbouring chunks go down this many tiles before moving right, so that a warp's reads and
  /// its writes both cover whole sectors.
  static constexpr int kBand = 4;

  View x;
  View out;  ///< Aligned rows of whole tiles.

  Extent extent() const {
    return {(out.cols / kTile + kBand - 1) / kBand, (x.cols + kTile - 1) / kTile * kBand};
  }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t band, int64_t chunk) const {
    const int64_t row = (band * kBand + chunk % kBand) * kTile;
    const int64_t col = chunk / kBand * kTile;
    if (row >= out.cols) return;
    if (row + kTile <= x.rows && col + kTile <= x.cols && is_aligned(x.data) &&
        x.pitch % kTile == 0) {
      return turn_whole_tile(row, col);
    }
    for (int64_t c = col; c < smaller(col + kTile, x.cols); ++c) {
      for (int64_t r = row; r < row + kTile; ++r) {
        *out.at<uint8_t>(c, r) = r < x.rows ? *x.at<uint8_t>(r, c) : 0;
      }
    }
  }

  BEVATRON_ANYWHERE void turn_whole_tile(int64_t row, int64_t col) const {
    Words tile[kTile];
    BEVATRON_UNROLL
    for (int r = 0; r < kTile; ++r) tile[r] = load_words(x.at<uint8_t>(row + r, col));
    BEVATRON_UNROLL
    for (int c = 0; c < kTile; ++c) {
      Words column{};
      BEVATRON_UNROLL
      for (int r = 0; r < kTile; ++r) {
        column.word[r / 4] |= (tile[r].word[c / 4] >> (c % 4 * 8) & 0xFF) << (r % 4 * 8);
      }
      store_words(out.at<uint8_t>(col + c, row), column);
    }
  }
};

/// Quantize, with a transposed result too. A chunk here is a tile of eight columns, and the tiles
/// follow each other as in TransposeBytes.
struct QuantizeTransposed {
  static constexpr int kRows = TransposeBytes::kTile;
  static constexpr int kBand = TransposeBytes::kBand;

  Quantize plain;
  View transposed;

  Extent extent() const {
    constexpr int kBandRows = kRows * kBand;
    return {(plain.x.rows + kBandRows - 1) / kBandRows, chunks_in(plain.x.cols) * kBand};
  }
  DType packing() const { return plain.packing(); }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t band, int64_t chunk) const {
    const View& x = plain.x;
    const int64_t first = (band * kBand + chunk % kBand) * kRows;
    const int64_t col = chunk / kBand * kChunk;
    const int64_t rows = smaller(x.rows - first, kRows);
    if (rows <= 0) return;
    const float factor = *plain.scale;
    uint64_t codes[kRows];
    float largest = 0;
    BEVATRON_UNROLL
    for (int r = 0; r < kRows; ++r) {  // Without a branch, so that the loads overlap.
      const Chunk values = Access::load(x, first + smaller(r, rows - 1), col);
      largest = fmaxf(largest, largest_magnitude(values));
      codes[r] = fp8_codes(values * factor, transposed.dtype);
    }
    if (plain.amax != nullptr) raise_to(plain.amax, largest);
    BEVATRON_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if (plain.out && r < rows) store_fp8(plain.out, first + r, col, codes[r]);
    }
    BEVATRON_UNROLL
    for (int c = 0; c < kChunk; ++c) {
      Words column{};
      BEVATRON_UNROLL
      for (int r = 0; r < kRows; ++r)
        column.word[r / 4] |= static_cast<uint32_t>(codes[r] >> (8 * c) & 0xFF) << (r % 4 * 8);
      if (c < Access::left(x, col)) store_column(column, col + c, first, rows);
    }
  }

  BEVATRON_ANYWHERE void store_column(const Words& column, int64_t col, int64_t first,
                                      int64_t rows) const {
    auto* target = transposed.at<uint8_t>(col, first);
    if (rows == kRows && is_aligned(target)) return store_words(target, column);
    BEVATRON_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if (r < rows) target[r] = static_cast<uint8_t>(column.word[r / 4] >> (r % 4 * 8));
    }
  }
};

/// cuBLASLt multiplies by its scales, and the backend's are those to divide by.
struct InvertScales {
  const float* scales[2];
  View inverses;  ///< The first element of each of two rows.

  Extent extent() const { return {2, 1}; }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t row, int64_t /*chunk*/) const {
    *inverses.at<float>(row) = 1 / *(row == 0 ? scales[0] : scales[1]);
  }
};

struct UpdateScales {
  View amax;
  View old_history;  ///< A copy, since lanes cannot shift a row in place.
  View history;
  View scales;
  float limit;
  bool use_largest;

  Extent extent() const { return {history.rows, history.cols}; }

  template <class Access, class Team>
  BEVATRON_ANYWHERE void on(Access, const Team& team, int64_t cast) const {
    const float newest = *amax.at<float>(cast);
    if (newest < 0) return;
    const float largest = team_max(team, history.cols, [&](int64_t age) {
      return *history.at<float>(cast, age) =
                 age > 0 ? *old_history.at<float>(cast, age - 1) : newest;
    });
    const float scale = limit / (use_largest ? largest : newest);
    if (scale > 0 && scale < INFINITY) team.once([&] { *scales.at<float>(cast) = scale; });
  }
};

}  // namespace bevatron::cuda::kernels
