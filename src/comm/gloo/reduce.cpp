#include "comm/gloo/reduce.h"

#include <algorithm>

#include "tensor/float_formats.h"

namespace bevatron {
namespace {

template <class T>
struct Native {
  using Stored = T;
  static T widen(T value) { return value; }
  static T narrow(T value) { return value; }
};

struct BrainHalf {
  using Stored = uint16_t;
  static float widen(uint16_t bits) { return bf16_to_float(bits); }
  static uint16_t narrow(float value) { return float_to_bf16(value); }
};

struct Half {
  using Stored = uint16_t;
  static float widen(uint16_t bits) { return kF16.to_float(bits); }
  static uint16_t narrow(float value) { return kF16.from_float(value); }
};

template <class Format, class Combine>
void fold(std::span<const std::byte* const> terms, std::span<std::byte> result, Combine combine) {
  using Stored = typename Format::Stored;
  constexpr size_t kBlock = 1024;  // The running totals stay in the first-level cache.
  decltype(Format::widen({})) totals[kBlock];
  const size_t count = result.size() / sizeof(Stored);
  for (size_t start = 0; start < count; start += kBlock) {
    const size_t length = std::min(kBlock, count - start);
    const Stored* first = reinterpret_cast<const Stored*>(terms.front()) + start;
    for (size_t i = 0; i < length; ++i) totals[i] = Format::widen(first[i]);
    for (const std::byte* term : terms.subspan(1)) {
      const Stored* values = reinterpret_cast<const Stored*>(term) + start;
      for (size_t i = 0; i < length; ++i) totals[i] = combine(totals[i], Format::widen(values[i]));
    }
    Stored* out = reinterpret_cast<Stored*>(result.data()) + start;
    for (size_t i = 0; i < length; ++i) out[i] = Format::narrow(totals[i]);
  }
}

template <class Format>
void reduce_as(std::span<const std::byte* const> terms, Reduction reduction,
               std::span<std::byte> result) {
  if (reduction == Reduction::sum) {
    fold<Format>(terms, result, [](auto a, auto b) { return a + b; });
  } else {
    fold<Format>(terms, result, [](auto a, auto b) { return b > a || b != b ? b : a; });
  }
}

}  // namespace

void reduce_terms(std::span<const std::byte* const> terms, DType dtype, Reduction reduction,
                  std::span<std::byte> result) {
  switch (dtype) {
    case DType::f32: return reduce_as<Native<float>>(terms, reduction, result);
    case DType::f64: return reduce_as<Native<double>>(terms, reduction, result);
    case DType::bf16: return reduce_as<BrainHalf>(terms, reduction, result);
    case DType::f16: return reduce_as<Half>(terms, reduction, result);
    default: require(false, "reduction of a type that is not floating-point");
  }
}

}  // namespace bevatron
