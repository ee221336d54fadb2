#pragma once

#include <cstdint>
#include <vector>

#include "tensor/tensor.h"

// What a sample or a microbatch carries besides its text.

namespace bevatron {

class IndexedDataset;

/// Where a sample of pretraining text comes from.
struct SampleOrigin {
  const IndexedDataset* dataset = nullptr;  ///< Null for made-up text.
  std::vector<int64_t> sequences;           ///< Those that it has tokens of.
  /// Its number before the cyclic loader reorders, and how many that loader draws from.
  int64_t row = 0;
  int64_t row_count = 0;
};

/// The passages retrieved for one sample's chunks.
struct Neighbours {
  /// [chunks, neighbours, neighbour length]
  std::vector<int32_t> tokens;
  /// Instruction records only: where the answer starts, which sets a microbatch's chunk length.
  int32_t prompt_length = 0;
  /// The length that chunks are counted back from, where the sample has lost its end.
  int32_t uncut_length = 0;
};

/// One tile of an image, and the tokens that stand in for it.
struct ImageTile {
  /// Normalised fp32 [patches, 3 * patch * patch]: patches row by row, each as channel, row,
  /// column. Absent if the batch was loaded without pixels.
  Tensor patches;
  /// The tile's embeddings replace those of `token_count` tokens from `first_token` on, counted in
  /// the sample or microbatch that holds it. A tile that a cut runs through keeps its first ones.
  int32_t first_token = 0;
  int32_t token_count = 0;
};

}  // namespace bevatron
