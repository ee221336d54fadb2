#pragma once

#include <string_view>

#include "launch/run_options.h"

namespace bevatron {

/// The script, in which those file tests of [[ ]] that may be about an entry point, a checkout or
/// a Python go through prelude.bash, as all of `[` and `test` do. Lines keep their numbers.
std::string with_file_tests_routed(std::string_view script, const Words& entry_points);

}  // namespace bevatron
