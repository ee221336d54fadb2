// Vector helpers and elementary functions. Like every -inl.h here, it is included by kernels.cpp
// once for each SIMD target, inside that target's namespace.

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Words = hn::RebindToUnsigned<Floats>;
using Vec = hn::Vec<Floats>;
using WordVec = hn::Vec<Words>;

constexpr int64_t kLanes = hn::MaxLanes(Floats());
constexpr float kInfinity = std::numeric_limits<float>::infinity();

HWY_INLINE Vec splat(float value) { return hn::Set(Floats(), value); }
HWY_INLINE WordVec splat_word(uint32_t value) { return hn::Set(Words(), value); }
HWY_INLINE WordVec bits_of(Vec value) { return hn::BitCast(Words(), value); }
HWY_INLINE Vec from_bits(WordVec bits) { return hn::BitCast(Floats(), bits); }
HWY_INLINE float sum_of(Vec value) { return hn::GetLane(hn::SumOfLanes(Floats(), value)); }
HWY_INLINE float max_of(Vec value) { return hn::GetLane(hn::MaxOfLanes(Floats(), value)); }

/// The bf16 values in the two halves of each word.
HWY_INLINE Vec lower_bf16(WordVec pairs) { return from_bits(hn::ShiftLeft<16>(pairs)); }
HWY_INLINE Vec upper_bf16(WordVec pairs) {
  return from_bits(hn::And(pairs, splat_word(0xFFFF0000)));
}

/// Added to a number's bits, this leaves the nearest bf16 in their upper half, or the even one.
HWY_INLINE WordVec bf16_rounding(WordVec bits) {
  return splat_word(0x7FFF) + hn::And(hn::ShiftRight<16>(bits), splat_word(1));
}

HWY_INLINE void prefetch_to_l1(const float* address) { __builtin_prefetch(address, 0, 3); }
HWY_INLINE void prefetch_to_l2(const float* address) { __builtin_prefetch(address, 0, 2); }

/// A whole vector's worth of a row, from element `at` on.
struct Whole {
  int64_t at;

  HWY_INLINE Vec load(const float* row) const { return hn::LoadU(Floats(), row + at); }
  HWY_INLINE void store(Vec value, float* row) const { hn::StoreU(value, Floats(), row + at); }
  HWY_INLINE Vec inside_or(Vec value, float /*outside*/) const { return value; }
};

/// The last `count` elements of a row. It touches no memory past them, and loads zeros there.
struct Tail {
  int64_t at;
  int64_t count;

  HWY_INLINE Vec load(const float* row) const {
#if HWY_MEM_OPS_MIGHT_FAULT
    float lanes[kLanes] = {};
    std::memcpy(lanes, row + at, count * sizeof(float));
    return hn::LoadU(Floats(), lanes);
#else
    return hn::MaskedLoad(hn::FirstN(Floats(), count), Floats(), row + at);
#endif
  }

  HWY_INLINE void store(Vec value, float* row) const {
#if HWY_MEM_OPS_MIGHT_FAULT
    float lanes[kLanes];
    hn::StoreU(value, Floats(), lanes);
    std::memcpy(row + at, lanes, count * sizeof(float));
#else
    hn::BlendedStore(value, hn::FirstN(Floats(), count), Floats(), row + at);
#endif
  }

  HWY_INLINE Vec inside_or(Vec value, float outside) const {
    return hn::IfThenElse(hn::FirstN(Floats(), count), value, splat(outside));
  }
};

/// Calls body(Whole) along a row of n elements, then body(Tail) for what is left.
template <class Body>
HWY_INLINE void for_each_vector(int64_t n, const Body& body) {
  int64_t at = 0;
  for (; at + kLanes <= n; at += kLanes) body(Whole{at});
  if (at < n) body(Tail{at, n - at});
}

#undef BEVATRON_LANES
/// Marks a lambda that for_each_vector calls.
#define BEVATRON_LANES HWY_ATTR __attribute__((always_inline))

/// coefficients[0] + coefficients[1] x + ...
template <size_t N>
HWY_INLINE Vec polynomial(Vec x, const float (&coefficients)[N]) {
  Vec sum = splat(coefficients[N - 1]);
#pragma GCC unroll 16
  for (size_t i = N - 1; i > 0; --i) sum = hn::MulAdd(sum, x, splat(coefficients[i - 1]));
  return sum;
}

/// exp(x) is power_of_two (1 + rest series), with |rest| at most ln 2 / 2.
struct ExpParts {
  Vec power_of_two;
  Vec rest;
  Vec series;
};

HWY_INLINE ExpParts exp_parts(Vec x) {
  // Adding this rounds to an integer and leaves its biased exponent in the low bits.
  const Vec rounder = splat(0x1.8p23F + 127);
  const Vec shifted = hn::MulAdd(x, splat(std::numbers::log2e_v<float>), rounder);
  const Vec exponent = shifted - rounder;
  Vec rest = hn::NegMulAdd(exponent, splat(0.693359375F), x);  // ln 2 in two parts
  rest = hn::NegMulAdd(exponent, splat(-2.12194440e-4F), rest);
  return {
      from_bits(hn::ShiftLeft<23>(bits_of(shifted))), rest,
      polynomial(rest, {1.0F, 0.49999994F, 0.16666521F, 0.04166839F, 0.00836871F, 0.00138146F})};
}

/// exp(x) for x up to 88, to 2 units in the last place. Unlike Highway's, it keeps a NaN, on
/// which the detection of overflow depends.
HWY_INLINE Vec exp(Vec x) {
  const ExpParts parts = exp_parts(x);
  const Vec power = hn::MulAdd(parts.series, parts.rest, splat(1));
  return hn::IfThenZeroElse(x < splat(-87), power * parts.power_of_two);
}

/// By way of exp(-2 |x|) - 1, which keeps its relative accuracy near zero. It keeps a NaN too.
HWY_INLINE Vec tanh(Vec x) {
  const Vec limit = splat(-20);
  const Vec exponent = splat(-2) * hn::Abs(x);
  const ExpParts parts = exp_parts(hn::IfThenElse(exponent < limit, limit, exponent));
  const Vec less_one =
      hn::MulAdd(parts.power_of_two, parts.rest * parts.series, parts.power_of_two - splat(1));
  return hn::CopySign(less_one / (less_one + splat(2)), x);
}

struct ValueAndSlope {
  Vec value;
  Vec slope;
};

HWY_INLINE Vec sigmoid(Vec x) {
  const Vec limit = splat(-80);
  return splat(1) / (splat(1) + exp(hn::Neg(hn::IfThenElse(x < limit, limit, x))));
}

/// random_bits of base/random.h, lane by lane.
HWY_INLINE WordVec random_words(RandomKey key, WordVec indices) {
  WordVec x = indices * splat_word(kRandomStep) + splat_word(static_cast<uint32_t>(key.value));
  x = hn::Xor(x, hn::ShiftRight<16>(x)) * splat_word(kRandomMix1);
  x = hn::Xor(x, splat_word(static_cast<uint32_t>(key.value >> 32)));
  x = hn::Xor(x, hn::ShiftRight<15>(x)) * splat_word(kRandomMix2);
  return hn::Xor(x, hn::ShiftRight<15>(x));
}

HWY_INLINE WordVec indices_from(uint32_t first) { return hn::Iota(Words(), 0) + splat_word(first); }

/// The factor for each element from `at` on: zero where dropped.
HWY_INLINE Vec dropout_factors(const RowDropout& dropout, int64_t at) {
  const WordVec words = random_words(dropout.key, indices_from(dropout.first + at));
  return hn::IfThenZeroElse(hn::RebindMask(Floats(), words < splat_word(dropout.threshold)),
                            splat(dropout.keep_scale));
}
