#include "base/numbers.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace bevatron {

std::string format_count(int64_t count) {
  std::string text = std::to_string(count);
  const int64_t first_digit = count < 0 ? 1 : 0;
  for (int64_t at = std::ssize(text) - 3; at > first_digit; at -= 3) text.insert(at, 1, ',');
  return text;
}

std::string format_bytes(double bytes) {
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
  size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < kUnits.size(); ++unit) bytes /= 1024;
  return fmt::format("{:.{}f} {}", bytes, unit == 0 ? 0 : 1, kUnits[unit]);
}

std::string format_duration(double seconds) {
  const int64_t s = std::llround(std::clamp(seconds, 0.0, 1e15));
  if (s < 60) return fmt::format("{}s", s);
  if (s < 3600) return fmt::format("{}m{:02}s", s / 60, s % 60);
  if (s < 86400) return fmt::format("{}h{:02}m", s / 3600, s / 60 % 60);
  return fmt::format("{}d{:02}h", s / 86400, s / 3600 % 24);
}

}  // namespace bevatron
