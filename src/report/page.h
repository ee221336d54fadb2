#pragma once

#include <span>
#include <string>
#include <string_view>

#include "report/history.h"

namespace bevatron {

/// One HTML page that loads nothing else. Its size does not grow with the length of the runs.
std::string report_page(std::string_view title, std::span<const RunHistory> runs);

}  // namespace bevatron
