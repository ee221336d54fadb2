#include "data/io/dataset_writer.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <span>

#include "base/error.h"

namespace bevatron {
namespace {

constexpr int64_t kHeaderBytes = 34;
constexpr int64_t kMegatronUint16Limit = 65500;

template <class T>
void write_all(File& file, const std::vector<T>& values) {
  file.write(std::as_bytes(std::span(values)));
}

template <class T>
void write_one(File& file, T value) {
  file.write(std::as_bytes(std::span(&value, 1)));
}

/// Reads `count` values back from a file that is being written, a block at a time.
template <class T, class Visit>
void read_back(const File& written, int64_t offset, int64_t count, const Visit& visit) {
  constexpr int64_t kBlockValues = 1 << 16;
  const File file = File::open_for_reading(written.path());
  std::vector<T> block;
  for (int64_t first = 0; first < count; first += kBlockValues) {
    block.resize(std::min(kBlockValues, count - first));
    file.read_at(offset + first * int64_t{sizeof(T)}, std::as_writable_bytes(std::span(block)));
    visit(block);
  }
}

std::optional<File> file_to_keep(const Path& path, bool overwrite) {
  if (std::error_code ignored; overwrite || !exists(path, ignored)) return std::nullopt;
  return File::open_for_reading(path);
}

bool holds_at(const File& file, int64_t offset, std::span<const std::byte> bytes) {
  if (offset + std::ssize(bytes) > file.size()) return false;
  std::vector<std::byte> held(bytes.size());
  file.read_at(offset, held);
  return std::ranges::equal(held, bytes);
}

bool is_copy_of(const File& file, const File& written) {
  bool same = file.size() == written.size();
  int64_t offset = 0;
  read_back<std::byte>(written, 0, written.size(), [&](const auto& block) {
    same = same && holds_at(file, offset, block);
    offset += std::ssize(block);
  });
  return same;
}

}  // namespace

DatasetWriter::DatasetWriter(const Path& prefix, int64_t vocab_size, bool overwrite)
    : prefix_(prefix),
      earlier_tokens_(file_to_keep(prefix.string() + ".bin", overwrite)),
      earlier_index_(file_to_keep(prefix.string() + ".idx", overwrite)),
      token_type_(vocab_size < kMegatronUint16Limit ? TokenType::uint16 : TokenType::int32),
      tokens_(prefix.string() + ".bin"),
      index_(prefix.string() + ".idx"),
      document_starts_(prefix.string() + ".documents") {
  write_header();
  write_one<int64_t>(document_starts_.file(), 0);
}

void DatasetWriter::write_header() {
  File& file = index_.file();
  if (::lseek(file.descriptor(), 0, SEEK_SET) != 0) {
    fail("cannot write {}: {}", file.path().string(), system_message(errno));
  }
  file.write(kIndexMagic);
  write_one<uint64_t>(file, 1);
  write_one(file, token_type_);
  write_one(file, sequence_count_);
  write_one(file, document_count_ + 1);
}

void DatasetWriter::refuse_to_replace() const {
  fail<UsageError>(
      "{} is a data set of other tokens; give another --output-prefix, or add --overwrite to "
      "replace it",
      prefix_.string());
}

void DatasetWriter::add_tokens(std::span<const std::byte> bytes) {
  if (!earlier_tokens_) {
    tokens_.file().write(bytes);
  } else if (!holds_at(*earlier_tokens_, token_bytes_, bytes)) {
    refuse_to_replace();
  }
  token_bytes_ += std::ssize(bytes);
}

void DatasetWriter::append(const TokenizedDocuments& documents) {
  if (token_type_ == TokenType::uint16) {
    const std::vector<uint16_t> ids(documents.ids.begin(), documents.ids.end());
    add_tokens(std::as_bytes(std::span(ids)));
  } else {
    add_tokens(std::as_bytes(std::span(documents.ids)));
  }
  write_all(index_.file(), documents.sequence_lengths);
  std::vector<int64_t> ends = documents.document_ends;
  for (int64_t& end : ends) end += sequence_count_;
  write_all(document_starts_.file(), ends);
  sequence_count_ += std::ssize(documents.sequence_lengths);
  document_count_ += std::ssize(ends);
}

void DatasetWriter::finish() {
  File& index = index_.file();
  int64_t offset = 0;
  read_back<int32_t>(index, kHeaderBytes, sequence_count_, [&](const auto& lengths) {
    std::vector<int64_t> offsets;
    offsets.reserve(lengths.size());
    for (const int32_t length : lengths) {
      offsets.push_back(offset);
      offset += length * size_of(token_type_);
    }
    write_all(index, offsets);
  });
  read_back<int64_t>(document_starts_.file(), 0, document_count_ + 1,
                     [&](const auto& starts) { write_all(index, starts); });
  write_header();
  if (earlier_tokens_ && earlier_tokens_->size() != token_bytes_) refuse_to_replace();
  if (earlier_index_ && !is_copy_of(*earlier_index_, index)) refuse_to_replace();
  index.sync();
  tokens_.file().sync();
}

void DatasetWriter::commit() {
  if (!earlier_tokens_) tokens_.commit();
  if (!earlier_index_) index_.commit();
}

}  // namespace bevatron
