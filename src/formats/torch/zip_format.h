#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

// Constants of PKWARE's ZIP format, which torch.save uses without compression.

namespace bevatron::zip {

inline constexpr uint32_t kLocalHeader = 0x04034B50;
inline constexpr uint32_t kDataDescriptor = 0x08074B50;
inline constexpr uint32_t kDirectoryEntry = 0x02014B50;
inline constexpr uint32_t kEnd = 0x06054B50;
inline constexpr uint32_t kEnd64 = 0x06064B50;
inline constexpr uint32_t kEnd64Locator = 0x07064B50;
inline constexpr uint16_t kExtra64 = 1;
/// In a 32-bit field: the value is in the zip64 record.
inline constexpr uint32_t kSee64 = 0xFFFFFFFF;

/// Continues a CRC-32, which starts from 0.
uint32_t crc(uint32_t so_far, std::span<const std::byte> bytes);

}  // namespace bevatron::zip
