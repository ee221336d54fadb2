#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "base/files.h"
#include "base/text.h"

namespace bevatron {

/// The bytes of a file, a pipe or standard input, unpacked if they are compressed with gzip, zstd,
/// xz or bzip2, a block at a time. The first block is there from the start.
class ByteStream {
 public:
  explicit ByteStream(Path path);
  ~ByteStream();

  const Path& path() const { return path_; }
  /// For messages.
  const std::string& name() const { return name_; }
  /// Whether the file holds these very bytes, and can be read at any place.
  bool is_plain_file() const;
  /// How much of the file itself has been read, from 0 to 1; 0 for a pipe.
  double share_read() const;

  std::string_view block() const { return block_; }
  bool is_last() const;
  void advance();

 private:
  class Unpacker;

  Path path_;
  std::string name_;
  std::unique_ptr<Unpacker> unpacker_;
  int64_t file_bytes_;
  std::string block_;
};

/// Those bytes as UTF-8 text.
class TextStream {
 public:
  TextStream(std::unique_ptr<ByteStream> bytes, LineEnds line_ends);

  const ByteStream& bytes() const { return *bytes_; }
  /// Appends the next block; false if that was the last.
  bool read(std::string& text);

 private:
  std::unique_ptr<ByteStream> bytes_;
  TextDecoder decoder_;
  bool is_first_ = true;
};

}  // namespace bevatron
