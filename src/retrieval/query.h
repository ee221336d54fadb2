#pragma once

#include <optional>

#include "data/sources/text_source.h"
#include "retrieval/retriever.h"

namespace bevatron::retrieval {

struct QueryConfig {
  SearchConfig search;
  PretrainingDataConfig data;
  PerPart<int64_t> requested{};  ///< Samples.
  int64_t width = 20;            ///< Neighbours to keep for a chunk.
  int64_t chunks_per_block = 100'000;
  int64_t recall_queries = 256;
  std::optional<int64_t> chunk_length;  ///< If given, it must be the database's.
  bool overwrite = false;  ///< Whether the neighbours of another search may be replaced.
};

/// Stores the neighbours of every chunk of the samples that a run will read. It keeps the blocks
/// that the same search has made for the same samples, so a run can be resumed or made longer.
void query_neighbours(const QueryConfig& config, const Tokenizer& tokenizer, Backend& backend,
                      const Log& log);

}  // namespace bevatron::retrieval
