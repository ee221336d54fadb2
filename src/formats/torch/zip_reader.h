#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

namespace bevatron {

/// Where an uncompressed member of a zip archive lies.
struct ZipRecord {
  std::shared_ptr<const Path> file;
  std::string name;
  int64_t offset = 0;
  int64_t size = 0;
  uint32_t crc = 0;  ///< 0 where the writer computed none, as torch.save can be told to.

  /// Reads the member from its file, and fails if it does not match its CRC.
  void verify() const;
  void expect_crc(uint32_t actual) const;
};

/// The members of `archive`, which is `file` or a part of it, with offsets from its start. General
/// zip libraries hide those offsets, and without them a tensor cannot be read in parts.
std::vector<ZipRecord> list_zip(std::string_view archive, const std::shared_ptr<const Path>& file);

}  // namespace bevatron
