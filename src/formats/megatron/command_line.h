#pragma once

#include <fmt/core.h>

#include <string>
#include <vector>

namespace bevatron::megatron {

/// Flags for Megatron's parser.
struct CommandLine {
  void add(const char* flag, const auto& value) {
    words.insert(words.end(), {flag, fmt::format("{}", value)});
  }
  void toggle(const char* flag, bool on = true) {
    if (on) words.emplace_back(flag);
  }

  std::vector<std::string> words;
};

}  // namespace bevatron::megatron
