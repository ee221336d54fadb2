#pragma once

#include <cstdint>
#include <span>

#include "base/files.h"

namespace bevatron {

inline constexpr int64_t kWholeDigestBytes = int64_t{256} << 20;

/// Of a file's size and bytes: all of up to `whole_bytes`, and otherwise 2,048 blocks of 8 KiB from
/// all over it.
uint64_t file_digest(const Path& path, int64_t whole_bytes = kWholeDigestBytes);
/// That of a file with these contents.
uint64_t contents_digest(std::span<const std::byte> contents);

}  // namespace bevatron
