#pragma once

#include <string>

#include "data/sources/text_source.h"
#include "retrieval/database.h"

namespace bevatron::retrieval {

/// Each includes those before it.
enum class BuildStage { chunks, trained_index, full_index };

struct BuildConfig {
  Project project;
  PretrainingDataConfig data;  ///< Its training part becomes the database.
  int64_t chunk_length = 64;
  EmbedderConfig embedder;
  /// A project keeps the block sizes that it began with.
  int64_t chunks_per_block = 100'000;
  int64_t sequences_per_block = 100'000;

  std::string index = "Flat";
  int64_t training_chunks = 1'000'000;
  double training_share = 1;  ///< Of those.
  double indexed_share = 1;   ///< Of all chunks.
  int threads = 0;
  BuildStage last_stage = BuildStage::full_index;
  bool overwrite = false;  ///< Whether another database or index in the project may be replaced.
};

/// Makes whatever is missing of the chunk table, the embeddings and the index, so that it can be
/// stopped at any time. It refuses a project that holds another database.
void build_database(const BuildConfig& config, const Tokenizer& tokenizer, Backend& backend,
                    const Log& log);

}  // namespace bevatron::retrieval
