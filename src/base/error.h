#pragma once

#include <fmt/core.h>

#include <source_location>
#include <stdexcept>
#include <string>
#include <utility>

namespace bevatron {

/// A failure that the user reads. Its text names the flag or file, the value and the way out.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Bad flags: the program exits with status 2.
class UsageError : public Error {
 public:
  using Error::Error;
};

template <class E = Error, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> text, Args&&... args) {
  throw E(fmt::format(text, std::forward<Args>(args)...));
}

[[noreturn]] void fail_invariant(const char* what, const std::source_location& where);

/// Guards a contract between parts of the program; no user input may be able to break it.
inline void require(bool holds, const char* what,
                    const std::source_location& where = std::source_location::current()) {
  if (!holds) fail_invariant(what, where);
}

/// The system's words for an errno value.
std::string system_message(int code);

}  // namespace bevatron
