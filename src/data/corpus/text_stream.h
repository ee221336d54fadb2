#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "base/files.h"
#include "base/text.h"

namespace bevatron {

/// A file or pipe, plain or compressed with gzip, zstd, xz or bzip2, as blocks of UTF-8 text with
/// LF line ends.
class TextStream {
 public:
  explicit TextStream(const Path& path);
  ~TextStream();

  /// Appends the next block; false if that was the last.
  bool read(std::string& text);
  /// How much of the file itself has been read; 0 for a pipe.
  int64_t file_position() const;

 private:
  class Unpacker;

  Path path_;
  std::unique_ptr<Unpacker> unpacker_;
  TextDecoder decoder_;
  bool is_first_ = true;
};

}  // namespace bevatron
