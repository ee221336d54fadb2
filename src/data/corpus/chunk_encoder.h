#pragma once

#include <cstdint>
#include <vector>

#include "data/corpus/corpus_reader.h"
#include "data/corpus/preprocess.h"
#include "data/io/dataset_writer.h"
#include "data/tokenizer.h"

namespace bevatron {

/// What one chunk gives to the data set of one key.
struct EncodedChunk {
  TokenizedDocuments documents;
  int64_t skipped_empty = 0;
};

/// Parses and tokenizes the records; one result per key. An error names the file and the line.
std::vector<EncodedChunk> encode_chunk(CorpusChunk chunk, const PreprocessConfig& config,
                                       const Tokenizer& tokenizer);

}  // namespace bevatron
