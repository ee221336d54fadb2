#include "retrieval/chunk_table.h"

#include <algorithm>
#include <cstring>

#include "checkpoint/native/checksum.h"
#include "retrieval/block_file.h"

namespace bevatron::retrieval {
namespace {

IndexedDataset open_corpus(const Project& project, const Corpus& corpus, int64_t vocab_size,
                           std::span<const Path> other_prefixes) {
  std::vector<Path> candidates{corpus.prefix};
  candidates.insert(candidates.end(), other_prefixes.begin(), other_prefixes.end());
  for (const Path& prefix : candidates) {
    if (!find_dataset(prefix)) continue;
    IndexedDataset dataset(prefix, vocab_size);
    if (fingerprint_of(dataset) == corpus.fingerprint) return dataset;
  }
  fail(
      "the database in {} was made for other data: {} {}; restore it, or delete {} and run "
      "`bevatron retro build` and `query` again",
      project.root.string(), corpus.prefix.string(),
      find_dataset(corpus.prefix) ? "has changed since" : "is gone", project.folder().string());
}

Tensor map_rows(const Project& project, const Database& database) {
  if (!std::filesystem::exists(project.chunks())) {
    fail("the database in {} is unfinished; run `bevatron retro build` again",
         project.root.string());
  }
  Tensor rows =
      map_table(project.chunks(), database.key(), "chunks", DType::i32, {-1, kChunkColumns});
  if (rows.rows() == 0) fail_damaged(project.chunks(), "it is empty");
  return rows;
}

}  // namespace

uint32_t chunk_checksum(std::span<const int32_t> tokens) {
  return static_cast<uint32_t>(checksum_of(std::as_bytes(tokens)));
}

ChunkTable::ChunkTable(const Project& project, const Database& database, int64_t vocab_size,
                       std::span<const Path> other_prefixes)
    : path_(project.chunks()), database_(database), rows_(map_rows(project, database)) {
  for (const Corpus& corpus : database.corpora) {
    corpora_.push_back(open_corpus(project, corpus, vocab_size, other_prefixes));
    known_prefixes_[corpora_.back().prefix()] = corpora_.size() - 1;
  }
}

Chunk ChunkTable::at(int64_t id) const {
  require(id >= 0 && id < size(), "a chunk is in the table");
  Chunk chunk;
  std::memcpy(&chunk, rows_.address(id), sizeof chunk);
  if (chunk.corpus >= corpora_.size() || chunk.length > chunk_length() ||
      chunk.sequence >= corpora_[chunk.corpus].sequence_count()) {
    fail_damaged(path_, fmt::format("chunk {} lies outside the data", id));
  }
  return chunk;
}

int64_t ChunkTable::document_of(const Chunk& chunk) const {
  return find_document(corpora_[chunk.corpus].index(), chunk.sequence);
}

std::vector<int32_t> ChunkTable::tokens(const Chunk& chunk) const {
  const IndexedDataset& corpus = corpora_[chunk.corpus];
  std::vector<int32_t> ids(chunk.length);
  const bool fits = int64_t{chunk.start} + chunk.length <= corpus.length(chunk.sequence);
  if (fits) corpus.read(chunk.sequence, chunk.start, ids);
  if (!fits || chunk_checksum(ids) != chunk.checksum) {
    fail(
        "sequence {} of {} is not what {} records: one of them has changed; delete {} and run "
        "`bevatron retro build` and `query` again",
        chunk.sequence, corpus.prefix().string(), path_.string(), path_.parent_path().string());
  }
  return ids;
}

std::optional<uint32_t> ChunkTable::find_corpus(const IndexedDataset& dataset) const {
  const std::scoped_lock lock(mutex_);
  if (!known_prefixes_.contains(dataset.prefix())) {
    const std::vector<Corpus>& corpora = database_.corpora;
    const auto same = std::ranges::find(corpora, fingerprint_of(dataset), &Corpus::fingerprint);
    std::optional<uint32_t>& number = known_prefixes_[dataset.prefix()];
    if (same != corpora.end()) number = same - corpora.begin();
  }
  return known_prefixes_[dataset.prefix()];
}

void ChunkTable::append_passage(int64_t id, int64_t count, const Exclusion& excluded,
                                std::vector<int32_t>& passage) const {
  for (int64_t step = 0; step < count; ++step) {
    const Chunk chunk = at((id + step + size()) % size());
    std::vector<int32_t> ids = excluded && excluded(chunk) ? std::vector<int32_t>() : tokens(chunk);
    ids.resize(chunk_length(), database_.eod);
    passage.insert(passage.end(), ids.begin(), ids.end());
  }
}

int64_t find_document(const IndexFile& index, int64_t sequence) {
  int64_t low = 0;
  for (int64_t high = index.document_count(); high - low > 1;) {
    const int64_t middle = low + (high - low) / 2;
    (index.document_start(middle) <= sequence ? low : high) = middle;
  }
  return low;
}

IndexRange whole_document(const IndexFile& index, int64_t sequence) {
  if (index.document_count() <= 0) return {sequence, 1};
  const int64_t document = find_document(index, sequence);
  const int64_t first = std::clamp<int64_t>(index.document_start(document), 0, sequence);
  const int64_t end =
      std::clamp(index.document_start(document + 1), sequence + 1, index.sequence_count());
  return {first, end - first};
}

}  // namespace bevatron::retrieval
