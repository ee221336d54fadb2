#include "formats/torch/zip_writer.h"

#include "formats/torch/byte_cursor.h"
#include "formats/torch/zip_format.h"

namespace bevatron {
namespace {

constexpr uint16_t kVersion = 45;         // The first with zip64.
constexpr uint16_t kSizesFollowData = 8;  // A flag.
constexpr uint16_t kStored = 0;
constexpr uint32_t kJanuary1980 = 0x0021'0000;
constexpr uint16_t kPaddingExtra = 0x4246;  // As PyTorch marks its own padding.
constexpr uint16_t kNone16 = 0;
constexpr uint32_t kNone32 = 0;

uint16_t length_of(std::string_view text) { return static_cast<uint16_t>(text.size()); }

std::string extra_field(uint16_t kind, const std::string& content) {
  return packed(kind, length_of(content)) + content;
}

}  // namespace

void ZipWriter::put(std::string_view bytes) {
  file_.write(bytes);
  position_ += bytes.size();
}

void ZipWriter::begin_member(std::string_view name) {
  constexpr uint64_t kFixedBytes = 30 + 4;  // The header, and that of the padding.
  member_ = {std::string(name), position_};
  std::string extras = extra_field(zip::kExtra64, packed(uint64_t{0}, uint64_t{0}));
  const uint64_t unpadded = position_ + kFixedBytes + name.size() + extras.size();
  extras += extra_field(kPaddingExtra, std::string((64 - unpadded % 64) % 64, '\0'));
  put(packed(zip::kLocalHeader, kVersion, kSizesFollowData, kStored, kJanuary1980, kNone32,
             zip::kSee64, zip::kSee64, length_of(name), length_of(extras)) +
      member_.name + extras);
}

void ZipWriter::append(std::span<const std::byte> bytes) {
  member_.crc = zip::crc(member_.crc, bytes);
  member_.size += bytes.size();
  put({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

void ZipWriter::end_member() {
  put(packed(zip::kDataDescriptor, member_.crc, member_.size, member_.size));
  const std::string extras =
      extra_field(zip::kExtra64, packed(member_.size, member_.size, member_.header_offset));
  // The zeros are the comment's length, the disk number and two kinds of attributes.
  directory_ += packed(zip::kDirectoryEntry, kVersion, kVersion, kSizesFollowData, kStored,
                       kJanuary1980, member_.crc, zip::kSee64, zip::kSee64, length_of(member_.name),
                       length_of(extras), kNone16, kNone16, kNone16, kNone32, zip::kSee64) +
                member_.name + extras;
  ++members_;
}

void ZipWriter::finish() {
  constexpr uint64_t kEnd64RestBytes = 44;
  constexpr uint32_t kDisks = 1;
  const uint64_t directory_offset = position_;
  put(directory_);
  const uint64_t end64_offset = position_;
  put(packed(zip::kEnd64, kEnd64RestBytes, kVersion, kVersion, kNone32, kNone32, members_, members_,
             uint64_t{directory_.size()}, directory_offset));
  put(packed(zip::kEnd64Locator, kNone32, end64_offset, kDisks));
  put(packed(zip::kEnd, kNone32, zip::kSee64, zip::kSee64, zip::kSee64, kNone16));
  file_.sync();
}

}  // namespace bevatron
