#include "data/io/index_file.h"

#include <bit>
#include <cstring>
#include <limits>

#include "base/error.h"
#include "base/numbers.h"

namespace bevatron {
namespace {

static_assert(std::endian::native == std::endian::little, "the files are little-endian");

template <class T>
T load(const std::byte* table, int64_t entry = 0) {
  T value;
  std::memcpy(&value, table + entry * int64_t{sizeof(T)}, sizeof(T));
  return value;
}

/// Walks through the file without ever passing its end.
class Cursor {
 public:
  Cursor(const IndexFile& file, std::string_view magic)
      : path_(file.path()), rest_(file.bytes().subspan(magic.size())) {}

  template <class T>
  const std::byte* table(uint64_t count) {
    if (count > rest_.size() / sizeof(T)) {
      fail("{} is cut short: it ends before what its header announces; copy or make it again",
           path_.string());
    }
    const std::byte* start = rest_.data();
    rest_ = rest_.subspan(count * sizeof(T));
    return start;
  }

  template <class T>
  T next() {
    return load<T>(table<T>(1));
  }

  void expect_version() {
    if (const auto version = next<uint64_t>(); version != 1) {
      fail("{} has index version {}, but only version 1 is known", path_.string(), version);
    }
  }

  /// `optional_bytes` is the size of a last table that a writer may have added.
  void expect_end(uint64_t optional_bytes) const {
    if (rest_.empty() || rest_.size() == optional_bytes) return;
    fail("{} is damaged: it has {} bytes more than its header announces; copy or make it again",
         path_.string(), format_count(std::ssize(rest_)));
  }

 private:
  const Path& path_;
  std::span<const std::byte> rest_;
};

TokenType token_type_of(uint64_t code, const Path& path) {
  if (code == 6 || code == 7) {
    fail("{} indexes floating-point values, not token ids", path.string());
  }
  if (code < 1 || code > 8) fail("{} is damaged: {} is no known dtype code", path.string(), code);
  return static_cast<TokenType>(code);
}

}  // namespace

int64_t size_of(TokenType type) {
  switch (type) {
    case TokenType::uint8:
    case TokenType::int8: return 1;
    case TokenType::int16:
    case TokenType::uint16: return 2;
    case TokenType::int32: return 4;
    case TokenType::int64: break;
  }
  return 8;
}

std::string_view name_of(TokenType type) {
  switch (type) {
    case TokenType::uint8: return "uint8";
    case TokenType::int8: return "int8";
    case TokenType::int16: return "int16";
    case TokenType::uint16: return "uint16";
    case TokenType::int32: return "int32";
    case TokenType::int64: break;
  }
  return "int64";
}

IndexFile::IndexFile(const Path& path) : path_(path), file_(path) {
  const std::string_view text(reinterpret_cast<const char*>(bytes().data()), bytes().size());
  if (text.starts_with(kIndexMagic)) {
    read_layout();
  } else if (text.starts_with(kOldIndexMagic)) {
    read_old_layout();
  } else if (kIndexMagic.starts_with(text) || kOldIndexMagic.starts_with(text)) {
    fail("{} is cut short: it has only {} bytes; copy or make it again", path.string(),
         text.size());
  } else {
    fail("{} is not a Megatron index, which begins with MMIDIDX; `bevatron preprocess` makes one",
         path.string());
  }
  if (document_count_ < 0) fail("{} is damaged: its table of documents is empty", path.string());
}

void IndexFile::read_layout() {
  Cursor cursor(*this, kIndexMagic);
  cursor.expect_version();
  token_type_ = token_type_of(cursor.next<uint8_t>(), path_);
  const auto sequences = cursor.next<uint64_t>();
  const auto document_bounds = cursor.next<uint64_t>();
  lengths_ = cursor.table<int32_t>(sequences);
  offsets_ = cursor.table<int64_t>(sequences);
  document_starts_ = cursor.table<int64_t>(document_bounds);
  cursor.expect_end(sequences);  // Multimodal sets add a mode byte per sequence.
  sequence_count_ = static_cast<int64_t>(sequences);
  document_count_ = static_cast<int64_t>(document_bounds) - 1;
}

void IndexFile::read_old_layout() {
  Cursor cursor(*this, kOldIndexMagic);
  cursor.expect_version();
  token_type_ = token_type_of(cursor.next<uint64_t>(), path_);
  if (const auto bytes = cursor.next<int64_t>(); bytes != size_of(token_type_)) {
    fail("{} is damaged: it gives {} bytes to each {}", path_.string(), bytes,
         name_of(token_type_));
  }
  const auto sequences = cursor.next<uint64_t>();
  const auto dimensions = cursor.next<uint64_t>();
  const auto document_bounds = cursor.next<uint64_t>();
  cursor.table<int64_t>(sequences);  // Dimension offsets, one more than there are sequences.
  cursor.next<int64_t>();
  offsets_ = cursor.table<int64_t>(sequences + 1);
  cursor.table<int64_t>(dimensions);
  document_starts_ = cursor.table<int64_t>(document_bounds);
  cursor.expect_end(0);
  is_old_form_ = true;
  sequence_count_ = static_cast<int64_t>(sequences);
  document_count_ = static_cast<int64_t>(document_bounds) - 1;
}

int64_t IndexFile::length(int64_t sequence) const {
  const int64_t length = is_old_form_
                             ? static_cast<int64_t>(load<uint64_t>(offsets_, sequence + 1) -
                                                    load<uint64_t>(offsets_, sequence))
                             : load<int32_t>(lengths_, sequence);
  if (length < 0 || length > std::numeric_limits<int32_t>::max()) {
    fail("{} is damaged: sequence {} has length {}; copy or make it again", path_.string(),
         sequence, length);
  }
  return length;
}

int64_t IndexFile::byte_offset(int64_t sequence) const {
  constexpr int64_t kMaxOffset = int64_t{1} << 56;  // So that arithmetic on it cannot overflow.
  const auto offset = load<int64_t>(offsets_, sequence);
  if (offset < 0 || offset > kMaxOffset) {
    fail("{} is damaged: sequence {} has offset {}; copy or make it again", path_.string(),
         sequence, offset);
  }
  return is_old_form_ ? offset * size_of(token_type_) : offset;
}

int64_t IndexFile::document_start(int64_t document) const {
  return load<int64_t>(document_starts_, document);
}

}  // namespace bevatron
