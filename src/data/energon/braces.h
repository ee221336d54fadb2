#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace bevatron {

inline constexpr size_t kMaxExpandedNames = 1 << 20;
inline constexpr size_t kMaxExpandedBytes = size_t{64} << 20;

/// The names that a pattern stands for, as in a shell: "s-{08..10}.tar" and "{a,b}.tar". Braces do
/// not nest.
std::vector<std::string> expand_braces(std::string_view pattern);

}  // namespace bevatron
