#pragma once

#include <functional>

#include "retrieval/chunk_table.h"

namespace bevatron::retrieval {

/// The embedding of every chunk, on disk in blocks.
class Embeddings {
 public:
  Embeddings(const Project& project, const Database& database, int64_t chunks)
      : project_(project), database_(database), chunks_(chunks) {}

  bool complete() const;
  /// Makes the blocks that are missing.
  void fill(const ChunkTable& table, const Tokenizer& tokenizer, Embedder& embedder,
            const Log& log) const;

  /// Of `count` chunks that are spread() over the table, hands `sink` those from `first` on, some
  /// thousands at a time.
  void read_spread(int64_t first, int64_t count,
                   const std::function<void(const Tensor& vectors)>& sink) const;

 private:
  int64_t block_rows(int64_t first) const;

  const Project& project_;
  const Database& database_;
  int64_t chunks_;
};

/// Counts the terms in a sample of the chunks for the lexical embedder, unless that is done.
void build_term_weights(const Project& project, const Database& database, const ChunkTable& table,
                        const Tokenizer& tokenizer);

}  // namespace bevatron::retrieval
