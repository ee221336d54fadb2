#pragma once

#include <functional>
#include <map>

#include "models/retro/chunks.h"

namespace bevatron {

/// Gives the [neighbours, neighbour length] tokens that go with one chunk's tokens.
using NeighbourSearch = std::function<std::vector<int32_t>(std::span<const int32_t> chunk)>;

/// What a Retro model keeps between the passes of one generation. The first pass ends a chunk, so
/// that the first new token already draws on neighbours; every later pass has one token.
class RetroReading {
 public:
  RetroReading(const RetroConfig& retro, NeighbourSearch search)
      : retro_(retro), search_(std::move(search)), grid_(1, 1) {}

  /// Searches for the chunks that `tokens` complete. At `position` 0 a new sequence starts. The
  /// plan counts chunk_rows from the sequence's start, and reader_rows within the pass.
  ChunkPlan advance(std::span<const int32_t> tokens, int64_t position);

  /// The keys and values of the latest chunk's neighbours, for one layer to keep.
  Tensor& latest(const void* layer) { return latest_[layer]; }

 private:
  RetroConfig retro_;
  NeighbourSearch search_;
  ChunkGrid grid_;
  std::vector<int32_t> text_;
  std::map<const void*, Tensor> latest_;
};

}  // namespace bevatron
