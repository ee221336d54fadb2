#pragma once

#include <fmt/core.h>

#include <cstdio>
#include <cstdlib>
#include <utility>

namespace bevatron::stand_in {

inline constexpr int kRefusalStatus = 70;

/// Ends the process. An error code would not do, since a caller may ignore it or fall back.
template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> text, Args&&... args) {
  std::fflush(stdout);
  fmt::print(stderr, "stand-in: {}\n", fmt::format(text, std::forward<Args>(args)...));
  std::_Exit(kRefusalStatus);
}

/// `rule` says what is wrong with the call unless `holds`.
inline void insist(bool holds, const char* call, const char* rule) {
  if (!holds) refuse("{}: {}", call, rule);
}

}  // namespace bevatron::stand_in
