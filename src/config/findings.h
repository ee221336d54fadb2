#pragma once

#include <fmt/core.h>

#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "config/flags/flags.h"

namespace bevatron {

/// Collects what the checks of one command line find, so that the user sees it all at once.
class Findings {
 public:
  /// Starts with what parsing found, and with notes on the flags that have no effect.
  explicit Findings(const Flags& flags);

  /// For checks whose findings are worded anew, or dropped: it starts with nothing.
  static Findings apart(const Flags& flags);

  const Flags& flags() const { return flags_; }

  /// An invalid setting. The caller carries on with some harmless value.
  template <class... Args>
  void problem(fmt::format_string<Args...> text, Args&&... args) {
    problems_.push_back(fmt::format(text, std::forward<Args>(args)...));
  }

  template <class... Args>
  void warn(fmt::format_string<Args...> text, Args&&... args) {
    warnings_.push_back(fmt::format(text, std::forward<Args>(args)...));
  }

  template <class... Args>
  void note(fmt::format_string<Args...> text, Args&&... args) {
    notes_.push_back(fmt::format(text, std::forward<Args>(args)...));
  }

  /// A problem, unless the flag is there with a bad value, which is one already. Under `plan` it is
  /// only a warning for the flags that no forecast depends on.
  void missing(std::string_view flag, std::string_view advice = "");
  /// A problem if more than one of the flags is given.
  void at_most_one_of(std::initializer_list<std::string_view> names);
  /// Warns about each of the flags that is given: it does nothing without `requirement`.
  void idle_without(std::string_view requirement, std::initializer_list<std::string_view> names);

  /// Whether the command is `plan` and there is nothing at `path`. It then warns of that, and says
  /// what the plan does `instead`.
  bool does_without(const Path& path, std::string_view instead);

  /// A file could not be used. If nothing else is wrong, finish() throws it as a plain Error.
  void failure(std::string text);
  /// The same, where further checks would be guesswork.
  [[noreturn]] void stop(std::string text);

  /// Whether nothing is wrong so far, so that a slow check is worth its time.
  bool clean() const { return problems_.empty() && failures_.empty(); }

  /// Each problem and failure once.
  std::string summary() const;

  /// Throws one UsageError with every problem; if there is none, logs the notes and warnings.
  void finish(const Log& log) const;

 private:
  [[noreturn]] void throw_all() const;

  const Flags& flags_;
  std::vector<std::string> problems_;
  std::vector<std::string> failures_;
  std::vector<std::string> warnings_;
  std::vector<std::string> notes_;
};

}  // namespace bevatron
