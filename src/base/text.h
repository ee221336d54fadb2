#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/files.h"

namespace bevatron {

/// A text file as UTF-8, however an editor saved it: a byte-order mark is dropped, UTF-16 is
/// converted and CRLF becomes LF.
std::string read_text_file(const Path& path, int64_t max_bytes);

/// Does the same to a stream, block by block. Bytes that are not UTF-16 pass unvalidated.
class TextDecoder {
 public:
  /// `origin` names the stream in errors.
  explicit TextDecoder(std::string origin) : origin_(std::move(origin)) {}

  /// Appends the text of the next block. The first block decides the encoding, so it should be the
  /// whole stream or some kilobytes of it; the others may be cut anywhere.
  void decode(std::string_view block, bool is_last, std::string& text);

 private:
  enum class Encoding { undecided, utf8, utf16_little, utf16_big };

  void detect_encoding(std::string_view& block);
  std::string convert_utf16(std::string_view block, bool is_last);
  void append_lines(std::string_view utf8, bool is_last, std::string& text);

  std::string origin_;
  Encoding encoding_ = Encoding::undecided;
  std::string half_character_;  ///< UTF-16 bytes that wait for the next block.
  bool holds_return_ = false;   ///< The last block ended in CR.
  bool return_ends_line_ = false;
};

void append_utf8(char32_t code_point, std::string& text);

/// The start of `text` in quotes, safe to print in a message.
std::string excerpt(std::string_view text);

}  // namespace bevatron
