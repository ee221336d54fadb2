#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <optional>

#include "base/log.h"
#include "data/io/index_file.h"
#include "params/param.h"
#include "retrieval/database.h"

namespace bevatron::retrieval {

/// The number of the document that holds `sequence`.
int64_t find_document(const IndexFile& index, int64_t sequence);

/// The sequences of that document.
IndexRange whole_document(const IndexFile& index, int64_t sequence);

/// A row of the table. Rows are in the order of the corpora and their text.
struct Chunk {
  uint32_t corpus = 0;
  uint32_t sequence = 0;
  uint32_t start = 0;
  uint32_t length = 0;
  uint32_t checksum = 0;  ///< Of its tokens, so that a corpus cannot change unnoticed.
};

inline constexpr int64_t kChunkColumns = sizeof(Chunk) / sizeof(int32_t);

uint32_t chunk_checksum(std::span<const int32_t> tokens);

/// Whether a chunk may not be retrieved. An empty one allows all.
using Exclusion = std::function<bool(const Chunk&)>;

/// The chunks of a database, and their tokens, which stay in the corpora. Thread-safe.
class ChunkTable {
 public:
  /// A corpus that is no longer where it was is looked for among `other_prefixes`.
  ChunkTable(const Project& project, const Database& database, int64_t vocab_size,
             std::span<const Path> other_prefixes = {});

  int64_t size() const { return rows_.rows(); }
  int64_t chunk_length() const { return database_.chunk_length; }
  int32_t eod() const { return database_.eod; }
  int64_t corpus_count() const { return std::ssize(corpora_); }
  Chunk at(int64_t id) const;
  const IndexedDataset& dataset_of(const Chunk& chunk) const { return corpora_[chunk.corpus]; }
  const Path& corpus_of(const Chunk& chunk) const { return dataset_of(chunk).prefix(); }
  int64_t document_of(const Chunk& chunk) const;
  /// Without padding.
  std::vector<int32_t> tokens(const Chunk& chunk) const;

  /// The corpus with the same contents, wherever it lies.
  std::optional<uint32_t> find_corpus(const IndexedDataset& dataset) const;

  /// Appends `count` chunks from `id` on, each padded with the end token. As in Megatron they run
  /// on into the next document and wrap around, so -1 stands for the last chunk. One from
  /// `excluded` is all padding.
  void append_passage(int64_t id, int64_t count, const Exclusion& excluded,
                      std::vector<int32_t>& passage) const;

 private:
  Path path_;
  Database database_;
  Tensor rows_;
  std::vector<IndexedDataset> corpora_;
  mutable std::mutex mutex_;
  mutable std::map<Path, std::optional<uint32_t>> known_prefixes_;
};

/// Cuts the corpora's sequences into chunks, leaves out those without a word, and writes the table.
void build_chunk_table(const Project& project, const Database& database, const Tokenizer& tokenizer,
                       int64_t vocab_size, const Log& log);

}  // namespace bevatron::retrieval
