#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "comm/placement.h"

namespace bevatron {

/// How run_local_ranks tells its copies who they are.
inline constexpr std::string_view kNprocRankVariable = "BEVATRON_NPROC_RANK";
inline constexpr std::string_view kNprocJobVariable = "BEVATRON_NPROC_JOB";

/// A number and where it came from, so that errors can quote it.
struct Given {
  int value = 0;
  std::string source;  ///< As the user would write it: "RANK=3" or "--rank 3".
};

/// An empty variable counts as unset.
std::optional<std::string> text_variable(const Environment& environment, std::string_view name);
/// Throws a UsageError if the variable is set to anything but a whole number.
std::optional<Given> number_variable(const Environment& environment, std::string_view name);

/// Throws a UsageError that quotes `source` if `text` is no whole number.
Given parse_given(std::string_view text, std::string source);
void check_range(const Given& given, int lowest, int highest);

}  // namespace bevatron
