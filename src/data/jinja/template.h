#pragma once

#include <ctime>
#include <memory>
#include <string_view>

#include "data/jinja/value.h"

namespace bevatron::jinja {

inline constexpr int64_t kMaxSourceBytes = 1 << 20;

struct Program;

/// A Jinja template, run as transformers runs chat templates. It comes from a stranger, so it can
/// reach nothing but its variables and the clock. Thread-safe.
class Template {
 public:
  /// An error, here and in render(), names the line.
  explicit Template(std::string_view source);

  /// Whether it has a {% generation %} block.
  bool marks_generation() const;
  bool mentions(std::string_view variable) const;

  /// The limits on steps and output grow with `input_bytes`, the size of the variables.
  Text render(const Entries& variables, size_t input_bytes, std::time_t now) const;

 private:
  std::shared_ptr<const Program> program_;
};

}  // namespace bevatron::jinja
