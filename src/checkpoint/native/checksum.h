#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace bevatron {

/// XXH3 with 64 bits and no seed.
uint64_t checksum_of(std::span<const std::byte> bytes);

inline uint64_t checksum_of(std::string_view text) {
  return checksum_of(std::as_bytes(std::span(text)));
}

}  // namespace bevatron
