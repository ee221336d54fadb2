#pragma once

#include <cstdint>
#include <string_view>

// Counter-based random numbers: a value is a pure function of a key and an element's logical
// place, so it depends on neither the parallel layout, nor threads, nor recomputation.

namespace bevatron {

/// Names one stream of random numbers. Narrow it with `with`: seed, then purpose, then row.
struct RandomKey {
  uint64_t value = 0;

  constexpr RandomKey with(uint64_t part) const {
    uint64_t x = (value ^ (value >> 29)) * 0xD1342543DE82EF95 + part + 0x9E3779B97F4A7C15;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;  // The SplitMix64 finalizer.
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
    return {x ^ (x >> 31)};
  }

  constexpr RandomKey with(std::string_view purpose) const {
    RandomKey key = with(purpose.size());
    for (const char letter : purpose) key = key.with(static_cast<unsigned char>(letter));
    return key;
  }
};

/// The multipliers of random_bits, which vector kernels repeat lane by lane.
inline constexpr uint32_t kRandomStep = 0x9E3779B1;
inline constexpr uint32_t kRandomMix1 = 0x21F0AAAD;
inline constexpr uint32_t kRandomMix2 = 0x735A2D97;

/// 32 uniform bits for element `index` of the stream. Only 32-bit operations, so it vectorises.
constexpr uint32_t random_bits(RandomKey key, uint32_t index) {
  uint32_t x = index * kRandomStep + static_cast<uint32_t>(key.value);
  x = (x ^ (x >> 16)) * kRandomMix1;
  x ^= static_cast<uint32_t>(key.value >> 32);
  x = (x ^ (x >> 15)) * kRandomMix2;
  return x ^ (x >> 15);
}

/// Uniform in (0, 1).
constexpr double random_unit(RandomKey key, uint32_t index) {
  return (random_bits(key, index) + 0.5) * 0x1p-32;
}

}  // namespace bevatron
