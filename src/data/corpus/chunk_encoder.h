#pragma once

#include <cstdint>
#include <vector>

#include "data/corpus/preprocess.h"
#include "data/io/dataset_writer.h"
#include "data/rows/reader.h"
#include "data/tokenizer.h"

namespace bevatron {

/// What one chunk gives to the data set of one key.
struct EncodedChunk {
  TokenizedDocuments documents;
  int64_t skipped_empty = 0;
};

/// Tokenizes the rows of `files` on several threads, with progress on `log`. `take` is called on
/// the caller's thread, in the order of the input, with one result per key.
void encode_corpus(const std::vector<Path>& files, const CorpusConfig& config,
                   const Tokenizer& tokenizer, const Log& log,
                   const std::function<void(const std::vector<EncodedChunk>&)>& take);

}  // namespace bevatron
