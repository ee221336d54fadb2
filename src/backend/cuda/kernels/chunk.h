#pragma once

#include <cmath>
#include <cstdint>

// A kernel body is a struct of operands whose code compiles for the GPU and for the host. It works
// on chunks of eight values, and never sees a thread index. It has one of two forms:
//
//   Extent extent();  void at(Access, row, chunk);      once for each place of the extent
//   Extent extent();  void on(Access, team, row);       once for each row, by a team (team.h)
//
// A body that also has `DType packing()` is compiled a second and third time, for operands that
// are all aligned bf16 or all aligned fp16 (access.h).

#ifdef __CUDACC__
#define BEVATRON_ANYWHERE __host__ __device__ __forceinline__
#else
#define BEVATRON_ANYWHERE inline
#endif

#ifdef __CUDA_ARCH__
#define BEVATRON_UNROLL _Pragma("unroll")
#define BEVATRON_UNROLL_BY_4 _Pragma("unroll 4")
#else
#define BEVATRON_UNROLL
#define BEVATRON_UNROLL_BY_4
#endif

namespace bevatron::cuda {

/// 16 bytes of a 16-bit type.
inline constexpr int kChunk = 8;

BEVATRON_ANYWHERE int64_t chunks_in(int64_t count) { return (count + kChunk - 1) / kChunk; }
BEVATRON_ANYWHERE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

/// The work of a kernel: so many rows of so many chunks.
struct Extent {
  int64_t rows = 0;
  int64_t chunks = 0;
};

/// Consecutive values of a row, in registers. Index it only in loops that are unrolled.
struct Chunk {
  float values[kChunk];

  BEVATRON_ANYWHERE float operator[](int i) const { return values[i]; }
};

/// The chunk of value(0), value(1), ...
template <class Value>
BEVATRON_ANYWHERE Chunk chunk_of(const Value& value) {
  Chunk chunk;
  BEVATRON_UNROLL
  for (int i = 0; i < kChunk; ++i) chunk.values[i] = value(i);
  return chunk;
}

BEVATRON_ANYWHERE Chunk repeated(float value) {
  return chunk_of([&](int) { return value; });
}

BEVATRON_ANYWHERE Chunk operator+(const Chunk& a, const Chunk& b) {
  return chunk_of([&](int i) { return a[i] + b[i]; });
}
BEVATRON_ANYWHERE Chunk operator-(const Chunk& a, const Chunk& b) {
  return chunk_of([&](int i) { return a[i] - b[i]; });
}
BEVATRON_ANYWHERE Chunk operator*(const Chunk& a, const Chunk& b) {
  return chunk_of([&](int i) { return a[i] * b[i]; });
}
BEVATRON_ANYWHERE Chunk operator+(const Chunk& a, float b) { return a + repeated(b); }
BEVATRON_ANYWHERE Chunk operator-(const Chunk& a, float b) { return a - repeated(b); }
BEVATRON_ANYWHERE Chunk operator*(const Chunk& a, float b) { return a * repeated(b); }

/// The first `count` values, and `rest` after them.
BEVATRON_ANYWHERE Chunk first_of(const Chunk& chunk, int64_t count, float rest) {
  const auto kept = static_cast<int>(count < 0 ? 0 : smaller(count, kChunk));
  return chunk_of([&](int i) { return i < kept ? chunk[i] : rest; });
}

/// `rest` in place of the first `count` values.
BEVATRON_ANYWHERE Chunk without_first(const Chunk& chunk, int64_t count, float rest) {
  const auto replaced = static_cast<int>(count < 0 ? 0 : smaller(count, kChunk));
  return chunk_of([&](int i) { return i < replaced ? rest : chunk[i]; });
}

/// A function's values and slopes. A kernel that reads only one of them computes only that.
struct Activated {
  Chunk value;
  Chunk slope;
};

BEVATRON_ANYWHERE float sum_of(const Chunk& c) {
  return ((c[0] + c[1]) + (c[2] + c[3])) + ((c[4] + c[5]) + (c[6] + c[7]));
}

/// Passes over NaN.
BEVATRON_ANYWHERE float max_of(const Chunk& c) {
  return fmaxf(fmaxf(fmaxf(c[0], c[1]), fmaxf(c[2], c[3])),
               fmaxf(fmaxf(c[4], c[5]), fmaxf(c[6], c[7])));
}

/// On the GPU, the special-function unit's: good to a few last places for arguments near zero.
BEVATRON_ANYWHERE float quick_exp(float x) {
#ifdef __CUDA_ARCH__
  return __expf(x);
#else
  return expf(x);
#endif
}

BEVATRON_ANYWHERE float sigmoid(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1, 1 + __expf(-x));
#else
  return 1 / (1 + expf(-x));
#endif
}

}  // namespace bevatron::cuda
