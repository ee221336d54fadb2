#include "models/retro/chunks.h"

#include <algorithm>

#include "base/numbers.h"
#include "base/random.h"

namespace bevatron {
namespace {

int64_t chunk_length_of(const RetroConfig& retro, const Microbatch& batch) {
  int64_t length = 0;
  for (const Neighbours& sample : batch.neighbours) {
    if (sample.prompt_length == 0) continue;
    length = std::max<int64_t>(
        {length, ceil_div(sample.uncut_length, 2), sample.uncut_length - sample.prompt_length});
  }
  return length > 0 ? length : retro.chunk_length;
}

}  // namespace

void ChunkPlan::add_chunk(int64_t begin, int64_t end, std::span<const int32_t> neighbours,
                          int64_t key) {
  neighbour_tokens.insert(neighbour_tokens.end(), neighbours.begin(), neighbours.end());
  const RandomKey chunk = RandomKey{}.with(key);
  for (size_t place = 0; place < neighbours.size(); ++place) {
    neighbour_keys.push_back(static_cast<int64_t>(chunk.with(place).value));
  }
  for (int64_t row = begin; row < begin + chunk_length; ++row) {
    chunk_rows.push_back(row < end ? static_cast<int32_t>(row) : -1);
  }
}

void ChunkPlan::add_readers(int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end; ++row) reader_rows.push_back(static_cast<int32_t>(row));
  reader_offsets.push_back(static_cast<int32_t>(reader_rows.size()));
}

void ChunkPlan::add_sequence(const ChunkGrid& grid, int64_t first, int64_t length,
                             std::span<const int32_t> neighbours, int64_t per_chunk, int64_t key) {
  const int64_t chunks = grid.complete(length);
  require(std::ssize(neighbours) >= chunks * per_chunk, "every chunk has its neighbours");
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    const int64_t end = grid.end(chunk);
    add_chunk(first + grid.begin(chunk), first + end,
              neighbours.subspan(chunk * per_chunk, per_chunk), key + end - 1);
    add_readers(first + end - 1, first + std::min(end - 1 + grid.length, length));
  }
}

ChunkPlan plan_chunks(const RetroConfig& retro, const Microbatch& batch) {
  ChunkPlan plan{.chunk_length = chunk_length_of(retro, batch)};
  for (size_t sample = 0; sample < batch.neighbours.size(); ++sample) {
    const Neighbours& neighbours = batch.neighbours[sample];
    const int64_t first = batch.sample_offsets[sample];
    const int64_t length = batch.sample_offsets[sample + 1] - first;
    const ChunkGrid grid(std::max<int64_t>(neighbours.uncut_length, length), plan.chunk_length);
    plan.add_sequence(grid, first, length, neighbours.tokens, retro.tokens_per_chunk(),
                      batch.token_keys[first]);
  }
  return plan;
}

Neighbours blank_neighbours(const RetroConfig& retro, int64_t seq_length) {
  return {
      std::vector<int32_t>(ceil_div(seq_length, retro.chunk_length) * retro.tokens_per_chunk())};
}

}  // namespace bevatron
