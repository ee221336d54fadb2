#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "base/files.h"

namespace bevatron {

/// What text without a byte-order mark may hold.
enum class Unmarked {
  utf8,       ///< Anything else is an Error that names the line.
  any_bytes,  ///< For a reader that passes bytes on, or skips what it cannot use.
};

enum class LineEnds { lf, kept };

/// Text as UTF-8, however an editor saved it: a byte-order mark names the encoding and is dropped,
/// and CRLF becomes LF. `origin` names the bytes in errors.
std::string decode_text(std::string_view bytes, std::string origin,
                        Unmarked unmarked = Unmarked::utf8);
std::string read_text_file(const Path& path, int64_t max_bytes, Unmarked unmarked = Unmarked::utf8);

/// Does the same to a stream, block by block.
class TextDecoder {
 public:
  explicit TextDecoder(std::string origin, Unmarked unmarked = Unmarked::utf8,
                       LineEnds line_ends = LineEnds::lf);
  ~TextDecoder();

  /// Appends the text of the next block. The first block decides the encoding and the line ends, so
  /// it should be the whole stream or some kilobytes of it; the others may be cut anywhere.
  void decode(std::string_view block, bool is_last, std::string& text);

 private:
  class Converter;

  void choose_converter(std::string_view& first_block);
  void append_lines(std::string_view utf8, bool is_last, std::string& text);

  std::string origin_;
  Unmarked unmarked_;
  LineEnds line_ends_;
  std::unique_ptr<Converter> converter_;  ///< None while bytes pass as they are.
  bool is_first_ = true;
  bool holds_return_ = false;  ///< The last block ended in CR.
  bool return_ends_line_ = false;
};

void append_utf8(char32_t code_point, std::string& text);

/// The start of `text` in quotes, safe to print in a message.
std::string excerpt(std::string_view text);

}  // namespace bevatron
