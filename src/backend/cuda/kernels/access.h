#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "backend/cuda/kernels/view.h"

// The ways to move chunks between memory and registers. Each has
//
//   Chunk load(view, row, col, limit)     values past the row's end, or past `limit`, read as zero
//   void store(view, row, col, chunk, limit)                     ... and are not written
//   int64_t left(view, col)               how many of the chunk's values exist; may exceed kChunk

namespace bevatron::cuda {

/// What one widest access moves.
struct alignas(kAccessBytes) Words {
  uint32_t word[4];
};

/// Copied as CUDA's own vector type, which the compiler never splits into narrower accesses.
BEVATRON_ANYWHERE Words load_words(const void* address) {
  const uint4 words = *static_cast<const uint4*>(address);
  return {{words.x, words.y, words.z, words.w}};
}

BEVATRON_ANYWHERE void store_words(void* address, const Words& words) {
  *static_cast<uint4*>(address) = {words.word[0], words.word[1], words.word[2], words.word[3]};
}

template <DType Type>
BEVATRON_ANYWHERE Chunk widen(const Words& words) {
  return chunk_of([&](int i) {
    const auto bits = static_cast<uint16_t>(words.word[i / 2] >> (i % 2 * 16));
    if constexpr (Type == DType::bf16) {
      return __bfloat162float(__nv_bfloat16_raw{bits});
    } else {
      return __half2float(__half_raw{bits});
    }
  });
}

template <DType Type>
BEVATRON_ANYWHERE Words narrow(const Chunk& chunk) {
  Words words;
  BEVATRON_UNROLL
  for (int i = 0; i < kChunk / 2; ++i) {
    if constexpr (Type == DType::bf16) {
      const __nv_bfloat162_raw pair = __floats2bfloat162_rn(chunk[2 * i], chunk[2 * i + 1]);
      words.word[i] = pair.x | uint32_t{pair.y} << 16;
    } else {
      const __half2_raw pair = __floats2half2_rn(chunk[2 * i], chunk[2 * i + 1]);
      words.word[i] = pair.x | uint32_t{pair.y} << 16;
    }
  }
  return words;
}

/// Whole, aligned chunks of one 16-bit type. No branch parts two loads, so they overlap.
template <DType Type>
struct Packed {
  static BEVATRON_ANYWHERE int64_t left(const View& /*view*/, int64_t /*col*/) { return kChunk; }

  static BEVATRON_ANYWHERE Chunk load(const View& view, int64_t row, int64_t col,
                                      int64_t /*limit*/ = kChunk) {
    return widen<Type>(load_words(view.at<uint16_t>(row, col)));
  }

  static BEVATRON_ANYWHERE void store(const View& view, int64_t row, int64_t col,
                                      const Chunk& chunk, int64_t /*limit*/ = kChunk) {
    store_words(view.at<uint16_t>(row, col), narrow<Type>(chunk));
  }
};

/// fp32, in widest accesses wherever a chunk is whole and aligned.
struct Floats {
  static BEVATRON_ANYWHERE Chunk load(const View& view, int64_t row, int64_t col,
                                      int64_t limit = kChunk) {
    const float* values = view.at<float>(row, col);
    const auto count = static_cast<int>(smaller(view.cols - col, smaller(limit, kChunk)));
    if (count < kChunk || !is_aligned(values)) {
      return chunk_of([&](int i) { return i < count ? values[i] : 0.0F; });
    }
    const float4 low = reinterpret_cast<const float4*>(values)[0];
    const float4 high = reinterpret_cast<const float4*>(values)[1];
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  static BEVATRON_ANYWHERE void store(const View& view, int64_t row, int64_t col,
                                      const Chunk& chunk, int64_t limit = kChunk) {
    auto* values = view.at<float>(row, col);
    const auto count = static_cast<int>(smaller(view.cols - col, smaller(limit, kChunk)));
    if (count == kChunk && is_aligned(values)) {
      reinterpret_cast<float4*>(values)[0] = {chunk[0], chunk[1], chunk[2], chunk[3]};
      reinterpret_cast<float4*>(values)[1] = {chunk[4], chunk[5], chunk[6], chunk[7]};
      return;
    }
    BEVATRON_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      if (i < count) values[i] = chunk[i];
    }
  }
};

/// Any of fp32, bf16 and fp16, at any place; still in widest accesses wherever it can.
struct General {
  static BEVATRON_ANYWHERE int64_t left(const View& view, int64_t col) { return view.cols - col; }

  static BEVATRON_ANYWHERE Chunk load(const View& view, int64_t row, int64_t col,
                                      int64_t limit = kChunk) {
    if (view.dtype == DType::f32) return Floats::load(view, row, col, limit);
    const uint16_t* halves = view.at<uint16_t>(row, col);
    const auto count = static_cast<int>(smaller(view.cols - col, smaller(limit, kChunk)));
    Words words{};
    if (count == kChunk && is_aligned(halves)) {
      words = load_words(halves);
    } else {
      BEVATRON_UNROLL
      for (int i = 0; i < kChunk; ++i) {
        if (i < count) words.word[i / 2] |= uint32_t{halves[i]} << (i % 2 * 16);
      }
    }
    return view.dtype == DType::bf16 ? widen<DType::bf16>(words) : widen<DType::f16>(words);
  }

  static BEVATRON_ANYWHERE void store(const View& view, int64_t row, int64_t col,
                                      const Chunk& chunk, int64_t limit = kChunk) {
    if (view.dtype == DType::f32) return Floats::store(view, row, col, chunk, limit);
    auto* halves = view.at<uint16_t>(row, col);
    const auto count = static_cast<int>(smaller(view.cols - col, smaller(limit, kChunk)));
    const Words words =
        view.dtype == DType::bf16 ? narrow<DType::bf16>(chunk) : narrow<DType::f16>(chunk);
    if (count == kChunk && is_aligned(halves)) return store_words(halves, words);
    BEVATRON_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      if (i < count) halves[i] = static_cast<uint16_t>(words.word[i / 2] >> (i % 2 * 16));
    }
  }

  static BEVATRON_ANYWHERE float element(const View& view, int64_t row, int64_t col) {
    if (view.dtype == DType::f32) return *view.at<float>(row, col);
    const Words words{{*view.at<uint16_t>(row, col)}};
    return view.dtype == DType::bf16 ? widen<DType::bf16>(words)[0] : widen<DType::f16>(words)[0];
  }
};

/// An optional operand: zeros where it is absent.
template <class Access>
BEVATRON_ANYWHERE Chunk load_or_zeros(const View& view, int64_t row, int64_t col) {
  return view ? Access::load(view, row, col) : Chunk{};
}

/// Calls run(access) with the quickest access that the body's operands allow.
template <class Body, class Run>
void with_access(const Body& body, const Run& run) {
  if constexpr (requires { body.packing(); }) {
    const DType packing = body.packing();
    if (packing == DType::bf16) return run(Packed<DType::bf16>{});
    if (packing == DType::f16) return run(Packed<DType::f16>{});
  }
  run(General{});
}

}  // namespace bevatron::cuda
