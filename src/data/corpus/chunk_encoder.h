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

/// Tokenizes the rows; one result per key. An error names the file and the row.
std::vector<EncodedChunk> encode_chunk(RowChunk& chunk, const PreprocessConfig& config,
                                       const Tokenizer& tokenizer);

}  // namespace bevatron
