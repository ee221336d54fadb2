#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace bevatron {

inline constexpr int64_t kMaxListLength = 1 << 16;

/// Evaluates the Python in which Megatron's flags give a number for each layer, such as
/// "([1]*3+[0])*2". Nothing if it is malformed, or longer than kMaxListLength.
std::optional<std::vector<int64_t>> parse_list_expression(std::string_view text);

}  // namespace bevatron
