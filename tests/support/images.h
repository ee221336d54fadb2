#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace bevatron::test {

/// A PNG file with that header, whose pixel data is `rows` (each begins with a filter byte).
std::string png_file(uint32_t width, uint32_t height, int bit_depth, int color_type,
                     std::string_view rows);

/// A PNG file of RGB noise.
std::string png_file(uint32_t width, uint32_t height, uint64_t seed);

}  // namespace bevatron::test
