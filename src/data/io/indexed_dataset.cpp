#include "data/io/indexed_dataset.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/error.h"
#include "base/numbers.h"

namespace bevatron {
namespace {

constexpr int64_t kInt32Limit = int64_t{1} << 31;

Path with_suffix(const Path& prefix, const char* suffix) { return prefix.string() + suffix; }

bool is_present(const Path& path) {
  std::error_code error;  // A folder that may not be searched is reported when the file is opened.
  return std::filesystem::status(path, error).type() != std::filesystem::file_type::not_found;
}

bool has_a_file(const Path& prefix) {
  return is_present(with_suffix(prefix, ".idx")) || is_present(with_suffix(prefix, ".bin"));
}

/// A data set that the user may have meant: in the folder `prefix`, or with a longer name.
std::optional<Path> similar_dataset(const Path& prefix) {
  std::error_code error;
  const bool is_folder = std::filesystem::is_directory(prefix, error);
  const Path folder = is_folder ? prefix : prefix.parent_path();
  const std::string start = is_folder ? "" : prefix.filename().string();
  std::optional<Path> first;
  for (const auto& entry :
       std::filesystem::directory_iterator(folder.empty() ? "." : folder, error)) {
    const Path& file = entry.path();
    if (file.extension() != ".idx" || !file.filename().string().starts_with(start)) continue;
    if (const Path found = folder / file.stem(); !first || found < *first) first = found;
  }
  return first;
}

Path checked_prefix(const Path& prefix) {
  const Path index = with_suffix(prefix, ".idx");
  const Path tokens = with_suffix(prefix, ".bin");
  const bool has_index = is_present(index);
  if (has_index != is_present(tokens)) {
    fail("{} is missing; a data set needs it beside {}", (has_index ? tokens : index).string(),
         (has_index ? index : tokens).string());
  }
  if (has_index) return prefix;
  if (const auto meant = find_dataset(prefix)) {
    fail("{} is one file of a data set; name the set without the extension: {}", prefix.string(),
         meant->string());
  }
  if (const auto meant = similar_dataset(prefix)) {
    fail("there is no {} or {}; did you mean {}?", index.string(), tokens.string(),
         meant->string());
  }
  fail("there is no {} or {}; `bevatron preprocess` makes them from text", index.string(),
       tokens.string());
}

struct BadId {
  int64_t place;
  int64_t id;
};

template <class T>
std::optional<BadId> copy_ids(const std::byte* from, int64_t limit, std::span<int32_t> into) {
  for (int64_t place = 0; place < std::ssize(into); ++place) {
    T id;
    std::memcpy(&id, from + place * int64_t{sizeof(T)}, sizeof(T));
    if (static_cast<uint64_t>(id) >= static_cast<uint64_t>(limit)) return BadId{place, id};
    into[place] = static_cast<int32_t>(static_cast<std::make_unsigned_t<T>>(id));
  }
  return std::nullopt;
}

std::optional<BadId> copy_ids(TokenType type, const std::byte* from, int64_t limit,
                              std::span<int32_t> into) {
  switch (type) {
    case TokenType::uint8: return copy_ids<uint8_t>(from, limit, into);
    case TokenType::int8: return copy_ids<int8_t>(from, limit, into);
    case TokenType::int16: return copy_ids<int16_t>(from, limit, into);
    case TokenType::uint16: return copy_ids<uint16_t>(from, limit, into);
    case TokenType::int32: return copy_ids<int32_t>(from, limit, into);
    case TokenType::int64: break;
  }
  return copy_ids<int64_t>(from, limit, into);
}

int64_t end_offset(const IndexFile& index, int64_t sequence) {
  return index.byte_offset(sequence) + index.length(sequence) * size_of(index.token_type());
}

void verify_documents(const IndexFile& index) {
  int64_t previous = 0;
  for (int64_t document = 0; document <= index.document_count(); ++document) {
    const int64_t start = index.document_start(document);
    if (start < previous || start > index.sequence_count() || (document == 0 && start != 0)) {
      fail("{} is damaged: document {} starts at sequence {} of {}", index.path().string(),
           document, start, index.sequence_count());
    }
    previous = start;
  }
}

}  // namespace

IndexedDataset::IndexedDataset(const Path& prefix, int64_t vocab_size)
    : prefix_(checked_prefix(prefix)),
      index_(with_suffix(prefix, ".idx")),
      tokens_(with_suffix(prefix, ".bin")),
      id_limit_(vocab_size > 0 ? std::min(vocab_size, kInt32Limit) : kInt32Limit) {
  const int64_t expected = sequence_count() > 0 ? end_offset(index_, sequence_count() - 1) : 0;
  const int64_t found = std::ssize(tokens_.bytes());
  if (found == expected) return;
  fail("{0}.bin has {1} bytes, but {0}.idx describes {2}: {3}; copy or make both again",
       prefix.string(), format_count(found), format_count(expected),
       found < expected ? "it is cut short, or they do not belong together"
                        : "they do not belong together");
}

const std::byte* IndexedDataset::locate(int64_t sequence) const {
  if (end_offset(index_, sequence) > std::ssize(tokens_.bytes())) {
    fail("{0}.idx is damaged: sequence {1} ends outside {0}.bin; copy or make both again",
         prefix_.string(), sequence);
  }
  return tokens_.bytes().data() + index_.byte_offset(sequence);
}

void IndexedDataset::read(int64_t sequence, int64_t first, std::span<int32_t> into) const {
  require(sequence >= 0 && sequence < sequence_count() && first >= 0 &&
              first + std::ssize(into) <= length(sequence),
          "a read lies inside one sequence");
  const TokenType type = index_.token_type();
  const auto bad = copy_ids(type, locate(sequence) + first * size_of(type), id_limit_, into);
  if (!bad) return;
  const std::string where = fmt::format("{}.bin has token id {} at place {} of sequence {}",
                                        prefix_.string(), bad->id, first + bad->place, sequence);
  if (bad->id < 0 || bad->id >= kInt32Limit) fail("{}, which is in no vocabulary", where);
  fail(
      "{}, but the vocabulary has only {} ids; name the tokenizer that made the data. If that "
      "tokenizer has more ids than a loaded model, --extra-vocab-size 0 gives them embeddings",
      where, id_limit_);
}

DatasetSummary verify_dataset(const Path& prefix, int64_t vocab_size) {
  const IndexedDataset dataset(prefix, vocab_size);
  const IndexFile& index = dataset.index();
  verify_documents(index);
  DatasetSummary summary{.prefix = prefix,
                         .format = index.is_old_form() ? "TNTIDX" : "MMIDIDX",
                         .dtype = std::string(name_of(index.token_type())),
                         .documents = index.document_count(),
                         .sequences = index.sequence_count()};
  std::array<int32_t, 4096> block{};
  for (int64_t sequence = 0; sequence < summary.sequences; ++sequence) {
    const int64_t expected = summary.tokens * size_of(index.token_type());
    if (index.byte_offset(sequence) != expected) {
      fail("{} is damaged: sequence {} starts at byte {}, but those before it end at byte {}",
           index.path().string(), sequence, index.byte_offset(sequence), expected);
    }
    const int64_t length = dataset.length(sequence);
    for (int64_t first = 0; first < length; first += std::ssize(block)) {
      const std::span ids(block.data(), std::min(std::ssize(block), length - first));
      dataset.read(sequence, first, ids);
      summary.largest_id = std::max<int64_t>(summary.largest_id, std::ranges::max(ids));
    }
    summary.tokens += length;
    summary.empty_sequences += length == 0 ? 1 : 0;
    summary.longest_sequence = std::max(summary.longest_sequence, length);
  }
  return summary;
}

std::optional<Path> find_dataset(const Path& path) {
  if (has_a_file(path)) return path;
  Path prefix = Path(path).replace_extension();
  if ((path.extension() == ".bin" || path.extension() == ".idx") && has_a_file(prefix)) {
    return prefix;
  }
  return std::nullopt;
}

}  // namespace bevatron
