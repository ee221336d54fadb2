#pragma once

#include <cstdint>
#include <optional>

namespace bevatron {

/// LLaMA 3's stretching of the long wavelengths.
struct Llama3Scaling {
  double factor = 8;
  double low_freq_factor = 1;
  double high_freq_factor = 4;
  int64_t original_positions = 8192;

  bool operator==(const Llama3Scaling&) const = default;
};

struct RotaryConfig {
  double base = 10000;
  double percent = 1;        ///< The share of each head's channels that turns.
  bool interleaved = false;  ///< Pair channels (2j, 2j + 1), not (j, j + half).
  double interpolation = 1;  ///< Positions are divided by this (linear scaling).
  std::optional<Llama3Scaling> llama3;

  bool operator==(const RotaryConfig&) const = default;
};

}  // namespace bevatron
