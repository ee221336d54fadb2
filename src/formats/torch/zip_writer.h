#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "base/files.h"

namespace bevatron {

/// Writes an uncompressed zip64 archive, whose members start at multiples of 64 bytes so that
/// PyTorch can map them.
class ZipWriter {
 public:
  explicit ZipWriter(const Path& path) : file_(File::create(path)) {}

  void begin_member(std::string_view name);
  void append(std::span<const std::byte> bytes);
  void end_member();
  /// Returns once the complete archive is on stable storage.
  void finish();

 private:
  struct Member {
    std::string name;
    uint64_t header_offset = 0;
    uint64_t size = 0;
    uint32_t crc = 0;
  };

  void put(std::string_view bytes);

  File file_;
  uint64_t position_ = 0;
  Member member_;
  std::string directory_;
  uint64_t members_ = 0;
};

}  // namespace bevatron
