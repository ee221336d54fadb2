#pragma once

#include <fmt/core.h>

#include <functional>
#include <string_view>
#include <utility>

namespace bevatron {

/// Where a component tells the user things that are not errors. Default-constructed, it is silent.
class Log {
 public:
  using Sink = std::function<void(std::string_view line)>;

  Log() = default;
  Log(Sink info, Sink warning) : info_(std::move(info)), warning_(std::move(warning)) {}

  /// Information on standard output, warnings on standard error.
  static Log console();
  /// Everything on standard error, for commands whose standard output is their result.
  static Log diagnostics();

  template <class... Args>
  void info(fmt::format_string<Args...> text, Args&&... args) const {
    if (info_) info_(fmt::format(text, std::forward<Args>(args)...));
  }

  template <class... Args>
  void warn(fmt::format_string<Args...> text, Args&&... args) const {
    if (warning_) warning_(fmt::format(text, std::forward<Args>(args)...));
  }

 private:
  Sink info_;
  Sink warning_;
};

}  // namespace bevatron
