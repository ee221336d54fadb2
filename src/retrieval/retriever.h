#pragma once

#include <span>
#include <string>
#include <vector>

#include "retrieval/chunk_table.h"
#include "retrieval/index/vector_index.h"
#include "retrieval/search_config.h"

namespace bevatron {

struct Passage {
  /// The chunk that matched and its continuation, each padded with the end token.
  std::vector<int32_t> tokens;
  int64_t chunk = -1;  ///< -1 if the search found too few; the passage is then all padding.
  Path corpus;
  int64_t document = 0;  ///< In the corpus.
  float distance = 0;    ///< Squared Euclidean.
};

/// Searches a project's database. One thread at a time may use it.
class Retriever {
 public:
  /// The tokenizer and the backend must outlive it. `other_prefixes` are as for a ChunkTable.
  Retriever(const SearchConfig& config, const Tokenizer& tokenizer, Backend& backend,
            std::span<const Path> other_prefixes = {});

  int64_t chunk_length() const { return table_.chunk_length(); }
  /// The `count` passages nearest to `query`, which may have any length.
  std::vector<Passage> retrieve(std::span<const int32_t> query, int64_t count,
                                int64_t retrieved_chunks);

  const retrieval::Database& database() const { return database_; }
  const retrieval::ChunkTable& table() const { return table_; }
  /// Changes with anything that can change the hits.
  uint64_t key() const;

  /// Appends the text of each chunk of `tokens`. If the chunk length does not
  /// divide, the first chunk is the short one.
  void add_chunk_texts(std::span<const int32_t> tokens, std::vector<std::string>& texts) const;
  Tensor embed(std::span<const std::string> texts) { return embedder_->embed(texts); }
  /// The configured number of hits or `at_least`, whichever is more. Their ids are the table's.
  std::vector<retrieval::Hits> search(const Tensor& queries, int64_t at_least) const;
  /// The first `count` of `hits` that are not from `excluded`.
  retrieval::Hits select(const retrieval::Hits& hits, const retrieval::Exclusion& excluded,
                         int64_t count) const;

 private:
  SearchConfig config_;
  const Tokenizer& tokenizer_;
  retrieval::Database database_;
  retrieval::ChunkTable table_;
  retrieval::VectorIndex index_;
  retrieval::IndexSource source_;
  std::unique_ptr<retrieval::Embedder> embedder_;
};

}  // namespace bevatron
