#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace bevatron {

/// Runs the command that `words` (argv without the program's name) ask for. Prints any error, and
/// returns the exit status.
int run_program(std::string_view name, std::vector<std::string> words);

}  // namespace bevatron
