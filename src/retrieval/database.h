#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "data/io/indexed_dataset.h"
#include "data/tokenizer.h"
#include "retrieval/embed/bert_folder.h"
#include "retrieval/embed/embedder.h"
#include "retrieval/project.h"

namespace bevatron::retrieval {

/// What --retro-embedder takes in place of a model's folder.
inline constexpr std::string_view kLexical = "lexical";

/// The searchable sequences of one data set.
struct Corpus {
  Path prefix;
  uint64_t fingerprint = 0;
  int64_t begin = 0;
  int64_t end = 0;
};

struct EmbedderConfig {
  Path folder;  ///< Empty for the lexical embedder.
  Pooling pooling = Pooling::automatic;
  int64_t max_length = 256;  ///< In WordPiece tokens.
  int64_t size = 256;        ///< Of a vector; a model has its own.
};

/// All that the chunks and their embeddings depend on: the contents of database.json.
struct Database {
  std::vector<Corpus> corpora;
  int64_t chunk_length = 0;
  int32_t eod = 0;
  uint64_t tokenizer_fingerprint = 0;
  EmbedderConfig embedder;
  uint64_t model_fingerprint = 0;
  int64_t chunks_per_block = 0;
  int64_t sequences_per_block = 0;

  /// Explains how to make one if there is none.
  static Database read(const Project& project);
  void write(const Project& project) const;

  /// The flag to which `other` gives another meaning, or nothing. Paths and blocks do not count.
  std::string difference(const Database& other) const;
  /// The same for databases without a difference.
  uint64_t key() const;
};

/// These tell contents apart wherever they lie. Of a file above 16 MiB they read an even sample.
uint64_t fingerprint_of(const IndexedDataset& dataset);
uint64_t fingerprint_of(const BertFolder& model);
uint64_t fingerprint_of(const Tokenizer& tokenizer);

/// The embedder that `database` was built with. A `model_folder` that is not empty must hold the
/// same model, or be kLexical if there is none.
std::unique_ptr<Embedder> open_embedder(const Project& project, const Database& database,
                                        const Path& model_folder, Backend& backend);

/// What an embedder gets for `tokens`: their text, with a space for each end of a document.
std::string text_of(std::span<const int32_t> tokens, const Tokenizer& tokenizer);

}  // namespace bevatron::retrieval
