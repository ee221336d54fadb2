#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "base/files.h"

namespace bevatron {

struct Scalar {
  std::string tag;
  int64_t step = 0;
  double value = 0;  ///< Stored as fp32.
};

/// A new TensorBoard event file: a sequence of checksummed records, each one `Event` message.
class EventFile {
 public:
  /// Creates the folder where missing.
  explicit EventFile(const Path& folder);

  /// One unbuffered write, so that a running TensorBoard sees whole steps.
  void write(std::span<const Scalar> scalars);

 private:
  File file_;
  std::string
      opening_;  ///< Goes out with the first scalars, so that only write() meets a full disk.
};

/// CRC-32 with Castagnoli's polynomial.
uint32_t crc32c(std::string_view bytes);

}  // namespace bevatron
