#pragma once

#include <string>
#include <string_view>

#include "config/flags/flags.h"

namespace bevatron {

/// What to write in place of a flag that is misspelt, or that is named as in Hugging Face's
/// trainers. Empty if no name is near.
std::string advice_on_unknown_flag(std::string_view spelling, Command command);

/// The --unset that takes a launch script past its refused and unknown flags, and a line for each
/// way in which the run then differs. Empty unless `flags` are a run's and have such a flag.
std::string advice_on_obstacles(const Flags& flags);

}  // namespace bevatron
