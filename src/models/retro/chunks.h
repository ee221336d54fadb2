#pragma once

#include <span>
#include <vector>

#include "data/microbatch.h"
#include "models/retro/config.h"

// Which tokens form a chunk, and which attend to its neighbours. All of this is on the host.

namespace bevatron {

/// Chunks of a sequence, counted back from its end, so that only the first can be short. A chunk's
/// neighbours were found with all of its tokens, so they first reach its last one, and then the
/// next chunk's, but for the last.
struct ChunkGrid {
  ChunkGrid(int64_t sequence, int64_t chunk_length)
      : length(chunk_length), first_end((sequence - 1) % chunk_length + 1) {}

  int64_t end(int64_t chunk) const { return first_end + chunk * length; }
  int64_t begin(int64_t chunk) const { return chunk == 0 ? 0 : end(chunk - 1); }
  /// How many chunks lie wholly within the first `tokens`.
  int64_t complete(int64_t tokens) const { return (tokens - first_end + length) / length; }

  int64_t length;
  int64_t first_end;
};

/// The chunks of one forward pass whose neighbours reach any of its tokens.
struct ChunkPlan {
  int64_t chunk_length = 0;
  /// [chunks, neighbours, neighbour length], and the identities that key their dropout.
  std::vector<int32_t> neighbour_tokens;
  std::vector<int64_t> neighbour_keys;
  /// [chunks, chunk_length]: each chunk's own tokens, then -1 to fill a short one.
  std::vector<int32_t> chunk_rows;
  /// Chunk c's neighbours reach the tokens reader_rows[reader_offsets[c] up to [c + 1]].
  std::vector<int32_t> reader_rows;
  std::vector<int32_t> reader_offsets = {0};

  /// Adds the chunk of tokens [begin, end). `key` is unique to it.
  void add_chunk(int64_t begin, int64_t end, std::span<const int32_t> neighbours, int64_t key);
  void add_readers(int64_t begin, int64_t end);
  /// Adds all complete chunks of the `length` tokens from `first` on.
  void add_sequence(const ChunkGrid& grid, int64_t first, int64_t length,
                    std::span<const int32_t> neighbours, int64_t per_chunk, int64_t key);
};

/// Instruction records have two chunks, of which the first ends with the microbatch's shortest
/// prompt or at half the sequence; other samples have chunks of the model's length.
ChunkPlan plan_chunks(const RetroConfig& retro, const Microbatch& batch);

/// Neighbours of token 0 for a sample of that length.
Neighbours blank_neighbours(const RetroConfig& retro, int64_t seq_length);

}  // namespace bevatron
