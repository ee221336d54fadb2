#include "comm/tcp/reduce.h"

#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include <algorithm>
#include <cmath>

#include "tensor/float_formats.h"

namespace bevatron {
namespace {

// A format's widen() returns the wide values, using `room` if they must be converted.

template <class T>
struct Native {
  using Stored = T;
  using Wide = T;

  static const T* widen(const T* values, size_t /*count*/, T* /*room*/) { return values; }
  static void narrow(const T* values, size_t count, T* out) { std::copy_n(values, count, out); }
};

struct BrainHalf {
  using Stored = uint16_t;
  using Wide = float;

  static const float* widen(const uint16_t* bits, size_t count, float* room) {
    for (size_t i = 0; i < count; ++i) room[i] = bf16_to_float(bits[i]);
    return room;
  }
  static void narrow(const float* values, size_t count, uint16_t* out) {
    for (size_t i = 0; i < count; ++i) out[i] = float_to_bf16(values[i]);
  }
};

// Compilers cannot vectorise the portable fp16 conversions, which are slower than a fast network.
// These convert whole groups and return how many values that was.
#ifdef __x86_64__
[[gnu::target("f16c")]] size_t widen_with_f16c(const uint16_t* bits, size_t count, float* out) {
  size_t i = 0;
  for (; i + 8 <= count; i += 8) {
    const __m128i group = _mm_loadu_si128(reinterpret_cast<const __m128i*>(bits + i));
    _mm256_storeu_ps(out + i, _mm256_cvtph_ps(group));
  }
  return i;
}

[[gnu::target("f16c")]] size_t narrow_with_f16c(const float* values, size_t count, uint16_t* out) {
  size_t i = 0;
  for (; i + 8 <= count; i += 8) {
    const __m128i group = _mm256_cvtps_ph(_mm256_loadu_ps(values + i), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(out + i), group);
  }
  return i;
}
#elif defined(__aarch64__)
size_t widen_with_neon(const uint16_t* bits, size_t count, float* out) {
  size_t i = 0;
  for (; i + 4 <= count; i += 4) {
    vst1q_f32(out + i, vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(bits + i))));
  }
  return i;
}

size_t narrow_with_neon(const float* values, size_t count, uint16_t* out) {
  size_t i = 0;
  for (; i + 4 <= count; i += 4) {
    vst1_u16(out + i, vreinterpret_u16_f16(vcvt_f16_f32(vld1q_f32(values + i))));
  }
  return i;
}
#endif

struct Half {
  using Stored = uint16_t;
  using Wide = float;

  static const float* widen(const uint16_t* bits, size_t count, float* room) {
    size_t i = 0;
#ifdef __x86_64__
    if (__builtin_cpu_supports("f16c")) i = widen_with_f16c(bits, count, room);
#elif defined(__aarch64__)
    i = widen_with_neon(bits, count, room);
#endif
    for (; i < count; ++i) room[i] = kF16.to_float(bits[i]);
    return room;
  }
  static void narrow(const float* values, size_t count, uint16_t* out) {
    size_t i = 0;
#ifdef __x86_64__
    if (__builtin_cpu_supports("f16c")) i = narrow_with_f16c(values, count, out);
#elif defined(__aarch64__)
    i = narrow_with_neon(values, count, out);
#endif
    for (; i < count; ++i) out[i] = kF16.from_float(values[i]);
  }
};

template <class Format, class ResultFormat, class Combine>
void fold(std::span<const std::byte* const> terms, std::span<std::byte> result, Combine combine) {
  using Stored = typename Format::Stored;
  using Wide = typename Format::Wide;
  using Result = typename ResultFormat::Stored;
  constexpr size_t kBlock = 1024;  // The running totals stay in the first-level cache.
  Wide totals[kBlock];
  Wide room[kBlock];
  const size_t count = result.size() / sizeof(Result);
  for (size_t start = 0; start < count; start += kBlock) {
    const size_t length = std::min(kBlock, count - start);
    const auto widen = [&](const std::byte* term, Wide* into) {
      return Format::widen(reinterpret_cast<const Stored*>(term) + start, length, into);
    };
    const Wide* so_far = widen(terms.front(), totals);
    for (const std::byte* term : terms.subspan(1)) {
      const Wide* values = widen(term, room);
      for (size_t i = 0; i < length; ++i) totals[i] = combine(so_far[i], values[i]);
      so_far = totals;
    }
    ResultFormat::narrow(so_far, length, reinterpret_cast<Result*>(result.data()) + start);
  }
}

template <class Format, class ResultFormat = Format>
void reduce_as(std::span<const std::byte* const> terms, Reduction reduction,
               std::span<std::byte> result) {
  if (reduction == Reduction::sum) {
    fold<Format, ResultFormat>(terms, result, [](auto a, auto b) { return a + b; });
  } else {
    fold<Format, ResultFormat>(terms, result,
                               [](auto a, auto b) { return b > a || std::isnan(b) ? b : a; });
  }
}

}  // namespace

void reduce_terms(std::span<const std::byte* const> terms, DType dtype, Reduction reduction,
                  std::span<std::byte> result, std::optional<DType> result_dtype) {
  if (result_dtype && *result_dtype != dtype) {
    using Single = Native<float>;
    const auto is = [&](DType from, DType to) { return dtype == from && *result_dtype == to; };
    if (is(DType::bf16, DType::f32)) return reduce_as<BrainHalf, Single>(terms, reduction, result);
    if (is(DType::f16, DType::f32)) return reduce_as<Half, Single>(terms, reduction, result);
    if (is(DType::f32, DType::bf16)) return reduce_as<Single, BrainHalf>(terms, reduction, result);
    require(is(DType::f32, DType::f16), "a reduction into an unrelated type");
    return reduce_as<Single, Half>(terms, reduction, result);
  }
  switch (dtype) {
    case DType::f32: return reduce_as<Native<float>>(terms, reduction, result);
    case DType::f64: return reduce_as<Native<double>>(terms, reduction, result);
    case DType::bf16: return reduce_as<BrainHalf>(terms, reduction, result);
    case DType::f16: return reduce_as<Half>(terms, reduction, result);
    default: require(false, "reduction of a type that is not floating-point");
  }
}

}  // namespace bevatron
