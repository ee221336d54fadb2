#include "base/text.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace bevatron {

using namespace std::string_view_literals;

std::string read_text_file(const Path& path, int64_t max_bytes) {
  std::string text;
  TextDecoder(path.string()).decode(read_file(path, max_bytes), true, text);
  return text;
}

void TextDecoder::decode(std::string_view block, bool is_last, std::string& text) {
  const bool is_first = encoding_ == Encoding::undecided;
  if (is_first) detect_encoding(block);
  std::string converted;
  if (encoding_ != Encoding::utf8) block = converted = convert_utf16(block, is_last);
  if (is_first) {
    // A lone CR is a line end only in a file that has no other kind.
    return_ends_line_ = block.find('\n') == block.npos && block.find('\r') < block.size() - 1;
  }
  append_lines(block, is_last, text);
}

void TextDecoder::detect_encoding(std::string_view& block) {
  if (block.starts_with("\xFF\xFE\0\0"sv) || block.starts_with("\0\0\xFE\xFF"sv)) {
    fail("{} is UTF-32 text; save it as UTF-8", origin_);
  }
  const auto drop = [&](std::string_view mark) {
    const bool found = block.starts_with(mark);
    if (found) block.remove_prefix(mark.size());
    return found;
  };
  // Without a mark, UTF-16 shows by the zero bytes of its first two ASCII characters.
  const auto has_zeros_at = [&](size_t at) {
    return block.size() >= 4 && block[at] == 0 && block[at + 2] == 0 && block[1 - at] != 0 &&
           block[3 - at] != 0;
  };
  if (drop("\xFF\xFE") || has_zeros_at(1)) {
    encoding_ = Encoding::utf16_little;
  } else if (drop("\xFE\xFF") || has_zeros_at(0)) {
    encoding_ = Encoding::utf16_big;
  } else {
    drop("\xEF\xBB\xBF");
    encoding_ = Encoding::utf8;
  }
}

std::string TextDecoder::convert_utf16(std::string_view block, bool is_last) {
  const std::string bytes = half_character_ + std::string(block);
  const size_t high = encoding_ == Encoding::utf16_little ? 1 : 0;
  const auto unit_at = [&](size_t at) -> char32_t {
    return static_cast<uint8_t>(bytes[at + high]) << 8 | static_cast<uint8_t>(bytes[at + 1 - high]);
  };
  std::string utf8;
  size_t at = 0;
  for (; at + 2 <= bytes.size(); at += 2) {
    char32_t code_point = unit_at(at);
    if (code_point >= 0xD800 && code_point < 0xE000) {
      if (at + 4 > bytes.size()) break;
      const char32_t low = unit_at(at + 2);
      if (code_point >= 0xDC00 || low < 0xDC00 || low >= 0xE000) {
        fail("{} begins as UTF-16 text but holds half a character; is it the right file?", origin_);
      }
      code_point = 0x10000 + ((code_point - 0xD800) << 10) + (low - 0xDC00);
      at += 2;
    }
    append_utf8(code_point, utf8);
  }
  half_character_ = bytes.substr(at);
  if (is_last && !half_character_.empty()) {
    fail("{} is UTF-16 text that ends inside a character; is it cut short?", origin_);
  }
  return utf8;
}

void TextDecoder::append_lines(std::string_view utf8, bool is_last, std::string& text) {
  while (!utf8.empty() || (is_last && holds_return_)) {
    if (std::exchange(holds_return_, false) && !utf8.starts_with('\n')) {
      text += return_ends_line_ ? '\n' : '\r';
    }
    const size_t end = std::min(utf8.find('\r'), utf8.size());
    text += utf8.substr(0, end);
    holds_return_ = end < utf8.size();
    utf8.remove_prefix(end + (holds_return_ ? 1 : 0));
  }
}

void append_utf8(char32_t code_point, std::string& text) {
  if (code_point < 0x80) {
    text += static_cast<char>(code_point);
    return;
  }
  const int followers = code_point < 0x800 ? 1 : code_point < 0x10000 ? 2 : 3;
  text += static_cast<char>((0xFF80U >> followers) | (code_point >> (6 * followers)));
  for (int shift = 6 * (followers - 1); shift >= 0; shift -= 6) {
    text += static_cast<char>(0x80 | ((code_point >> shift) & 0x3F));
  }
}

std::string excerpt(std::string_view text) {
  constexpr size_t kMaxBytes = 60;
  std::string shown = "'";
  for (const char letter : text.substr(0, kMaxBytes)) {
    const auto byte = static_cast<uint8_t>(letter);
    shown += byte >= ' ' && byte <= '~' ? std::string(1, letter) : fmt::format("\\x{:02x}", byte);
  }
  return shown + (text.size() > kMaxBytes ? "...'" : "'");
}

}  // namespace bevatron
