#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

// Scalar conversions between fp32 and the narrow formats. All round to nearest, ties to even.

namespace bevatron {

constexpr float bf16_to_float(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

constexpr uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if (value != value) return (bits >> 16) | 0x40;  // Rounding could turn a NaN into infinity.
  return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

/// A format with a narrower exponent than fp32's.
struct SmallFloat {
  int exponent_bits;
  int mantissa_bits;
  uint32_t largest;   ///< The code of the largest finite value.
  uint32_t infinity;  ///< The code of infinity; 0 where there is none.
  bool saturates;     ///< Whether values past the largest become it, rather than infinity.

  constexpr int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  constexpr uint32_t sign_bit() const { return 1U << (exponent_bits + mantissa_bits); }
  /// The fp32 number whose last place is worth one subnormal step of this format.
  constexpr uint32_t subnormal_anchor() const { return (127 + 24 - bias() - mantissa_bits) << 23; }

  constexpr float to_float(uint32_t bits) const {
    const uint32_t code = bits & (sign_bit() - 1);
    uint32_t wide = (code << (23 - mantissa_bits)) + ((127 - bias()) << 23);
    if (code > largest) {
      wide = code == infinity ? 0x7F800000 : 0x7FC00000;
    } else if (code >> mantissa_bits == 0) {
      wide = std::bit_cast<uint32_t>(std::bit_cast<float>(subnormal_anchor() + code) -
                                     std::bit_cast<float>(subnormal_anchor()));
    }
    return std::bit_cast<float>(wide | ((bits & sign_bit()) != 0 ? 0x80000000 : 0));
  }

  constexpr uint32_t from_float(float value) const {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t sign = bits >> 31 != 0 ? sign_bit() : 0;
    const uint32_t magnitude = bits & 0x7FFFFFFF;
    if (magnitude > 0x7F800000) return sign | (sign_bit() - 1);
    if (static_cast<int>(magnitude >> 23) <= 127 - bias()) {
      // The addition itself rounds to a whole number of subnormal steps.
      const float sum = std::bit_cast<float>(magnitude) + std::bit_cast<float>(subnormal_anchor());
      return sign | (std::bit_cast<uint32_t>(sum) - subnormal_anchor());
    }
    const int dropped = 23 - mantissa_bits;
    const uint32_t rounded = magnitude + (1U << (dropped - 1)) - 1 + ((magnitude >> dropped) & 1);
    const uint32_t code = (rounded - ((127 - bias()) << 23)) >> dropped;
    return sign | std::min(code, saturates ? largest : infinity);
  }
};

inline constexpr SmallFloat kF16{5, 10, 0x7BFF, 0x7C00, false};
// The 8-bit formats saturate, as fp8 training expects.
inline constexpr SmallFloat kE4M3{4, 3, 0x7E, 0, true};
inline constexpr SmallFloat kE5M2{5, 2, 0x7B, 0x7C, true};

}  // namespace bevatron
