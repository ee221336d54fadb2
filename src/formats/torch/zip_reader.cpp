#include "formats/torch/zip_reader.h"

#include <algorithm>

#include "checkpoint/rectangles.h"
#include "formats/torch/byte_cursor.h"
#include "formats/torch/zip_format.h"

namespace bevatron {
namespace {

void expect_signature(ByteCursor& cursor, uint32_t signature) {
  if (cursor.read<uint32_t>() == signature) return;
  fail("{} is damaged: its zip structure is broken at byte {}", cursor.origin(), cursor.position());
}

struct Directory {
  uint64_t entries = 0;
  uint64_t offset = 0;
};

Directory find_directory(const ByteCursor& archive) {
  constexpr size_t kMaxEndBytes = 22 + 0xFFFF;  // The record, and the longest comment.
  constexpr size_t kLocatorBytes = 20;
  const std::string_view bytes = archive.rest();
  const size_t tail = bytes.size() - std::min(bytes.size(), kMaxEndBytes);
  const size_t found = bytes.substr(tail).rfind(packed(zip::kEnd));
  if (found == bytes.npos) fail("{} is cut short: its zip directory is missing", archive.origin());
  const size_t end = tail + found;

  if (end < kLocatorBytes ||
      archive.at(end - kLocatorBytes).read<uint32_t>() != zip::kEnd64Locator) {
    return {archive.at(end + 10).read<uint16_t>(), archive.at(end + 16).read<uint32_t>()};
  }
  ByteCursor end64 = archive.at(archive.at(end - kLocatorBytes + 8).read<uint64_t>());
  expect_signature(end64, zip::kEnd64);
  end64.take(28);  // Size, versions, disk numbers, entries on this disk.
  const auto entries = end64.read<uint64_t>();
  end64.take(8);  // The directory's size.
  return {entries, end64.read<uint64_t>()};
}

/// Replaces those of `fields` that did not fit in 32 bits, in their order.
void widen(ByteCursor extras, std::initializer_list<uint64_t*> fields) {
  while (extras.rest().size() >= 4) {
    const auto kind = extras.read<uint16_t>();
    ByteCursor extra(extras.take(extras.read<uint16_t>()), extras.origin());
    if (kind != zip::kExtra64) continue;
    for (uint64_t* field : fields) {
      if (*field == zip::kSee64) *field = extra.read<uint64_t>();
    }
  }
}

ZipRecord read_entry(ByteCursor& entry) {
  expect_signature(entry, zip::kDirectoryEntry);
  entry.take(6);  // Versions and flags.
  const auto method = entry.read<uint16_t>();
  entry.take(4);  // Time and date.
  ZipRecord record{.crc = entry.read<uint32_t>()};
  uint64_t stored_size = entry.read<uint32_t>();
  uint64_t size = entry.read<uint32_t>();
  const auto name_bytes = entry.read<uint16_t>();
  const auto extra_bytes = entry.read<uint16_t>();
  const auto comment_bytes = entry.read<uint16_t>();
  entry.take(8);  // Disk number and attributes.
  uint64_t header_offset = entry.read<uint32_t>();
  record.name = entry.take(name_bytes);
  widen({entry.take(extra_bytes), entry.origin()}, {&size, &stored_size, &header_offset});
  entry.take(comment_bytes);
  if (method != 0 || stored_size != size) {
    fail("{} has been compressed, which torch.save does not do; load and save it again in PyTorch",
         entry.origin());
  }

  ByteCursor local = entry.at(header_offset);
  expect_signature(local, zip::kLocalHeader);
  local.take(22);  // What the directory has said already.
  const auto local_name_bytes = local.read<uint16_t>();
  local.take(local_name_bytes + local.read<uint16_t>());
  record.offset = local.position();
  record.size = std::ssize(local.take(size));
  return record;
}

}  // namespace

void ZipRecord::expect_crc(uint32_t actual) const {
  if (crc == 0 || crc == actual) return;
  fail("{} is damaged: its member {} does not match its checksum", file->string(), name);
}

void ZipRecord::verify() const {
  const File input = File::open_for_reading(*file);
  RunBuffer buffer;
  uint32_t actual = 0;
  for (int64_t done = 0; done < size; done += kRunBytes) {
    const auto run = buffer.take(DType::u8, {std::min(kRunBytes, size - done)}).bytes();
    input.read_at(offset + done, run);
    actual = zip::crc(actual, run);
  }
  expect_crc(actual);
}

std::vector<ZipRecord> list_zip(std::string_view archive, const std::shared_ptr<const Path>& file) {
  const ByteCursor start(archive, file->native());
  const Directory directory = find_directory(start);
  ByteCursor entry = start.at(directory.offset);
  std::vector<ZipRecord> records;
  while (records.size() < directory.entries) records.emplace_back(read_entry(entry)).file = file;
  return records;
}

}  // namespace bevatron
