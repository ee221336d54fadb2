#pragma once

#include <cstdint>
#include <string>

namespace bevatron {

constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

/// "1,234,567"
std::string format_count(int64_t count);
/// "1.5 GiB"
std::string format_bytes(double bytes);
/// "45s", "12m05s", "3h07m", "2d04h"
std::string format_duration(double seconds);

}  // namespace bevatron
