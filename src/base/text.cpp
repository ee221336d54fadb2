#include "base/text.h"

#include <unicode/ucnv.h>
#include <unicode/utf8.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"

namespace bevatron {

/// ICU's conversion to UTF-8, which stops at the first byte that does not belong.
class TextDecoder::Converter {
 public:
  Converter(const char* encoding, std::string origin)
      : encoding_(encoding),
        origin_(std::move(origin)),
        from_(open(encoding)),
        to_(open("UTF-8")) {}

  std::string convert(std::string_view block, bool is_last) {
    std::string utf8;
    std::array<char, 1 << 16> buffer;
    const char* next = block.empty() ? "" : block.data();  // ICU refuses a null pointer.
    const char* const end = next + block.size();
    UErrorCode status = U_BUFFER_OVERFLOW_ERROR;
    while (status == U_BUFFER_OVERFLOW_ERROR) {
      status = U_ZERO_ERROR;
      char* written = buffer.data();
      ucnv_convertEx(to_.get(), from_.get(), &written, buffer.data() + buffer.size(), &next, end,
                     pivot_.data(), &pivot_read_, &pivot_written_, pivot_.data() + pivot_.size(),
                     /*reset=*/0, /*flush=*/static_cast<UBool>(is_last), &status);
      utf8.append(buffer.data(), written);
    }
    for (size_t at = utf8.find('\n'); at != utf8.npos; at = utf8.find('\n', at + 1)) ++line_;
    if (status > U_ZERO_ERROR) refuse(status, utf8);
    return utf8;
  }

 private:
  using Handle = std::unique_ptr<UConverter, void (*)(UConverter*)>;

  static Handle open(const char* encoding) {
    UErrorCode status = U_ZERO_ERROR;
    Handle converter(ucnv_open(encoding, &status), ucnv_close);
    ucnv_setToUCallBack(converter.get(), UCNV_TO_U_CALLBACK_STOP, nullptr, nullptr, nullptr,
                        &status);
    require(status <= U_ZERO_ERROR, "ICU converts every encoding that has a mark");
    return converter;
  }

  [[noreturn]] void refuse(UErrorCode status, std::string_view before) const {
    before.remove_prefix(before.rfind('\n') + 1);
    before.remove_prefix(before.size() - std::min<size_t>(before.size(), 30));
    const std::string place = before.empty() ? "" : " after " + excerpt(before);
    if (encoding_ == "UTF-8") {
      fail(
          "{}, line {}: the text{} is not UTF-8; convert the file, as with `iconv -f WINDOWS-1252 "
          "-t UTF-8`",
          origin_, line_, place);
    }
    fail("{}, line {}: the file is marked as {}, but {}{}; save it again, as UTF-8", origin_, line_,
         encoding_,
         status == U_TRUNCATED_CHAR_FOUND ? "is cut inside a character"
                                          : "holds half a character or a wrong one",
         place);
  }

  std::string encoding_;
  std::string origin_;
  Handle from_;
  Handle to_;
  std::array<UChar, 1024> pivot_{};  ///< Characters on their way from one to the other.
  UChar* pivot_read_ = pivot_.data();
  UChar* pivot_written_ = pivot_.data();
  int64_t line_ = 1;
};

std::string decode_text(std::string_view bytes, std::string origin, Unmarked unmarked) {
  std::string text;
  TextDecoder(std::move(origin), unmarked).decode(bytes, true, text);
  return text;
}

std::string read_text_file(const Path& path, int64_t max_bytes, Unmarked unmarked) {
  return decode_text(read_file(path, max_bytes), path.string(), unmarked);
}

TextDecoder::TextDecoder(std::string origin, Unmarked unmarked, LineEnds line_ends)
    : origin_(std::move(origin)), unmarked_(unmarked), line_ends_(line_ends) {}

TextDecoder::~TextDecoder() = default;

void TextDecoder::decode(std::string_view block, bool is_last, std::string& text) {
  const bool is_first = std::exchange(is_first_, false);
  if (is_first) choose_converter(block);
  std::string converted;
  if (converter_) block = converted = converter_->convert(block, is_last);
  if (is_first) {
    // A lone CR is a line end only in a file that has no other kind.
    return_ends_line_ = block.find('\n') == block.npos && block.find('\r') < block.size() - 1;
  }
  if (line_ends_ == LineEnds::kept && !return_ends_line_) {
    text += block;
  } else {
    append_lines(block, is_last, text);
  }
}

void TextDecoder::choose_converter(std::string_view& first_block) {
  const std::string_view start = first_block.substr(0, 512);
  int32_t mark_bytes = 0;
  UErrorCode status = U_ZERO_ERROR;
  const char* marked = ucnv_detectUnicodeSignature(start.data(), static_cast<int32_t>(start.size()),
                                                   &mark_bytes, &status);
  // UTF-7's mark is ordinary ASCII.
  if (marked != nullptr && std::string_view(marked) != "UTF-7") {
    first_block.remove_prefix(mark_bytes);
    converter_ = std::make_unique<Converter>(marked, origin_);
  } else if (unmarked_ == Unmarked::utf8) {
    if (std::ranges::count(start, '\0') > 1) {  // They are valid UTF-8, and so would pass.
      fail(
          "{} has zero bytes near its start, as binary data does, or UTF-16 without a byte-order "
          "mark; "
          "name a text file, or convert this one, as with `iconv -f UTF-16LE -t UTF-8`",
          origin_);
    }
    converter_ = std::make_unique<Converter>("UTF-8", origin_);
  }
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
  std::array<uint8_t, U8_MAX_LENGTH> bytes{};
  size_t size = 0;
  U8_APPEND_UNSAFE(bytes, size, code_point);
  text.append(bytes.begin(), bytes.begin() + size);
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
