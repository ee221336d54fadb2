#pragma once

#include <cmath>
#include <nlohmann/json.hpp>

#include "checkpoint/json_fields.h"

// Checked members of a config.json.

namespace bevatron::hugging_face {

inline void expect_flag(const JsonField& config, std::string_view key, bool supported) {
  if (config.get(key, supported) != supported) config[key].refuse("that option is not supported");
}

inline int64_t size(const JsonField& config, std::string_view key, int64_t fallback) {
  const auto field = config.find(key);
  return field ? field->integer_in(1, 1 << 28) : fallback;
}

inline double dropout(const JsonField& config, std::string_view key, double fallback) {
  const double value = config.get(key, fallback);
  if (std::isnan(value) || value < 0 || value >= 1)
    config[key].refuse("it must be at least 0 and below 1");
  return value;
}

inline double positive(const JsonField& field) {
  const auto value = field.as<double>();
  if (!std::isfinite(value) || value <= 0) field.refuse("it must be above 0");
  return value;
}

inline double positive(const JsonField& config, std::string_view key, double fallback) {
  const auto field = config.find(key);
  return field ? positive(*field) : fallback;
}

/// Null, unlike an absent key, means that there is none.
inline std::optional<double> positive_or_null(const JsonField& config, std::string_view key,
                                              std::optional<double> fallback) {
  if (!config.has(key)) return fallback;
  const auto field = config.find(key);
  return field ? std::optional(positive(*field)) : std::nullopt;
}

inline OrderedJson number_or_null(std::optional<double> value) {
  return value ? OrderedJson(*value) : OrderedJson();
}

}  // namespace bevatron::hugging_face
