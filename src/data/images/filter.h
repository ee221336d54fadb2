#pragma once

#include <cstdint>
#include <vector>

namespace bevatron {

/// How each output line, a row or a column, is weighed together from neighbouring input lines.
struct Filter {
  static constexpr int kFractionBits = 22;

  struct Line {
    int64_t first_input = 0;
    int64_t first_weight = 0;
    int64_t taps = 0;
  };
  std::vector<Line> lines;
  std::vector<int32_t> weights;  ///< Fixed-point.
};

/// Writes the filter's output lines, rounded and clamped. `size` bytes of each line are filtered, a
/// multiple of 48, and the lines of both `input` and `output` lie `stride` bytes apart.
void apply_filter(const Filter& filter, const uint8_t* input, uint8_t* output, int64_t size,
                  int64_t stride);

}  // namespace bevatron
