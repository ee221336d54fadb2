#pragma once

#include <cstdint>

namespace bevatron {

/// Delayed scaling for the four matrices of each transformer layer.
struct Fp8Config {
  bool hybrid = true;  ///< Output gradients in e5m2 rather than e4m3.
  int margin = 0;
  int64_t history_length = 1;
  bool history_max = false;     ///< Scale by the history's largest entry rather than its newest.
  bool weight_gradient = true;  ///< Whether that product also takes 8-bit operands.
};

}  // namespace bevatron
