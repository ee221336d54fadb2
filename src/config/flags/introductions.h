#pragma once

#include <span>
#include <string_view>

namespace bevatron {

/// What `bevatron COMMAND --help` opens with.
struct Introduction {
  std::string_view command;
  std::string_view examples;  ///< Lines for a shell.
  std::string_view flags;     ///< Those that most people need. Empty where the command has few.
};

std::span<const Introduction> introductions();

}  // namespace bevatron
