#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "base/log.h"
#include "data/attachments.h"
#include "params/param.h"
#include "retrieval/database.h"

namespace bevatron::retrieval {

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

/// The documents that a sample has tokens of. Retrieving from them would hand it its own labels.
struct OwnDocuments {
  std::optional<uint32_t> corpus;  ///< Nothing if its data set is not in the database.
  std::vector<IndexRange> sequences;

  bool hold(const Chunk& chunk) const;
};

/// The chunks of a database, and their tokens, which stay in the corpora. Thread-safe.
class ChunkTable {
 public:
  /// A corpus that is no longer where it was is looked for among `other_prefixes`.
  ChunkTable(const Project& project, const Database& database, int64_t vocab_size,
             std::span<const Path> other_prefixes = {});

  int64_t size() const { return rows_.rows(); }
  int64_t chunk_length() const { return database_.chunk_length; }
  Chunk at(int64_t id) const;
  const Path& corpus_of(const Chunk& chunk) const { return corpora_[chunk.corpus].prefix(); }
  int64_t document_of(const Chunk& chunk) const;
  /// Without padding.
  std::vector<int32_t> tokens(const Chunk& chunk) const;

  OwnDocuments documents_of(const SampleOrigin& origin) const;

  /// Appends `count` chunks from `id` on, each padded with the end token. As in Megatron they run
  /// on into the next document and wrap around, so -1 stands for the last chunk. One from
  /// `excluded` is all padding.
  void append_passage(int64_t id, int64_t count, const OwnDocuments& excluded,
                      std::vector<int32_t>& passage) const;

 private:
  std::optional<uint32_t> find_corpus(const IndexedDataset& dataset) const;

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
