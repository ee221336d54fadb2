#pragma once

#include <vector>

#include <cstdint>
#include <optional>
#include "backend/backend.h"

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

/// The cosines and sines of Rotation::table. They are fp32 in every precision, and are computed
/// only as far as positions have come, since models may allow millions.
class RotaryTable {
 public:
  RotaryTable(Backend& backend, const RotaryConfig& config, int64_t head_size);

  /// A table of at least that many positions.
  Tensor covering(int64_t positions);

 private:
  Backend& backend_;
  std::vector<double> frequencies_;
  Tensor table_;
};

}  // namespace bevatron
