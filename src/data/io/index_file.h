#pragma once

#include <cstdint>
#include <string_view>

#include "base/files.h"

namespace bevatron {

/// How a .bin file stores an id. The values are the index's own codes.
enum class TokenType : uint8_t { uint8 = 1, int8 = 2, int16 = 3, int32 = 4, int64 = 5, uint16 = 8 };

int64_t size_of(TokenType type);
/// As NumPy names it: "uint16".
std::string_view name_of(TokenType type);

inline constexpr std::string_view kIndexMagic{"MMIDIDX\0\0", 9};
inline constexpr std::string_view kOldIndexMagic{"TNTIDX\0\0", 8};

/// An .idx file of either form, mapped read-only. Opening checks its header and its size.
class IndexFile {
 public:
  explicit IndexFile(const Path& path);

  const Path& path() const { return path_; }
  std::span<const std::byte> bytes() const { return file_.bytes(); }
  bool is_old_form() const { return is_old_form_; }
  TokenType token_type() const { return token_type_; }
  int64_t sequence_count() const { return sequence_count_; }
  int64_t document_count() const { return document_count_; }

  /// In tokens; below 2^31.
  int64_t length(int64_t sequence) const;
  /// Into the .bin file; not negative, but not known to lie inside it.
  int64_t byte_offset(int64_t sequence) const;
  /// The first sequence of `document`, unchecked; `document_count()` gives the end of the last.
  int64_t document_start(int64_t document) const;

 private:
  void read_layout();
  void read_old_layout();

  Path path_;
  MappedFile file_;
  bool is_old_form_ = false;
  TokenType token_type_ = TokenType::uint16;
  int64_t sequence_count_ = 0;
  int64_t document_count_ = 0;
  // The tables, which are not aligned. The old form has element offsets and no lengths.
  const std::byte* lengths_ = nullptr;
  const std::byte* offsets_ = nullptr;
  const std::byte* document_starts_ = nullptr;
};

}  // namespace bevatron
