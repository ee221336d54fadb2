#include "models/retro/reading.h"

namespace bevatron {

ChunkPlan RetroReading::advance(std::span<const int32_t> tokens, int64_t position) {
  require(position == 0 || (position == std::ssize(text_) && tokens.size() == 1),
          "after its prompt, a Retro model reads one token at a time");
  if (position == 0) grid_ = ChunkGrid(std::ssize(tokens), retro_.chunk_length);
  text_.resize(position);
  text_.insert(text_.end(), tokens.begin(), tokens.end());
  const int64_t length = std::ssize(text_);

  std::vector<int32_t> neighbours;
  for (int64_t chunk = grid_.complete(position); chunk < grid_.complete(length); ++chunk) {
    const std::vector<int32_t> found =
        search_(std::span(text_).first(grid_.end(chunk)).subspan(grid_.begin(chunk)));
    require(std::ssize(found) == retro_.tokens_per_chunk(), "a search fills every neighbour");
    neighbours.insert(neighbours.end(), found.begin(), found.end());
  }

  ChunkPlan plan{.chunk_length = retro_.chunk_length};
  if (position == 0) {
    plan.add_sequence(grid_, 0, length, neighbours, retro_.tokens_per_chunk(), 0);
    return plan;
  }
  if (!neighbours.empty()) plan.add_chunk(length - retro_.chunk_length, length, neighbours, 0);
  plan.add_readers(0, 1);
  return plan;
}

}  // namespace bevatron
