#pragma once

#include <string>
#include <string_view>

namespace bevatron {

/// "1.2.3"
std::string_view version_number();

/// The text of `bevatron --version`: the number, then what this build can use on this machine.
std::string version_report();

}  // namespace bevatron
