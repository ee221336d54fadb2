#pragma once

#include <string>

#include "config/flags/command.h"

namespace bevatron {

/// The text of `bevatron --help`.
std::string program_help();
/// The text of `bevatron COMMAND --help`.
std::string command_help(Command command);
/// That of `--help-all`.
std::string complete_help(Command command);
/// The contents of docs/reference/flags.md.
std::string flag_reference();

}  // namespace bevatron
