#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <string>
#include <string_view>

#include "base/error.h"

namespace bevatron {

/// Reads little-endian fields from untrusted bytes. Running past their end is an Error.
class ByteCursor {
 public:
  /// `origin` names the bytes in errors, and must outlive the cursor.
  ByteCursor(std::string_view bytes, std::string_view origin) : bytes_(bytes), origin_(origin) {}

  int64_t position() const { return static_cast<int64_t>(position_); }
  std::string_view rest() const { return bytes_.substr(position_); }
  std::string_view origin() const { return origin_; }

  ByteCursor at(uint64_t position) const {
    ByteCursor moved(bytes_, origin_);
    moved.take(position);
    return moved;
  }

  std::string_view take(uint64_t count) {
    if (count > rest().size()) fail("{} is cut short or damaged at byte {}", origin_, position_);
    position_ += count;
    return bytes_.substr(position_ - count, count);
  }

  template <class T>
  T read() {
    std::array<char, sizeof(T)> bytes{};
    take(sizeof(T)).copy(bytes.data(), sizeof(T));
    return std::bit_cast<T>(bytes);
  }

  /// Up to the next newline, which is consumed too.
  std::string_view line() {
    const std::string_view text = take(rest().find('\n'));
    take(1);
    return text;
  }

 private:
  std::string_view bytes_;
  std::string_view origin_;
  size_t position_ = 0;
};

/// The fields as little-endian bytes, one after the other.
template <class... Fields>
std::string packed(Fields... fields) {
  std::string bytes;
  (bytes.append(reinterpret_cast<const char*>(&fields), sizeof fields), ...);
  return bytes;
}

}  // namespace bevatron
