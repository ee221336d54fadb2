#include "models/execution.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "base/error.h"

namespace bevatron {

LayerRange layers_of_stage(int64_t layers, const PipelineSplit& split, const StagePlace& place) {
  const int64_t stages = int64_t{place.ranks} * place.chunks;
  const int64_t stage = int64_t{place.chunk} * place.ranks + place.rank;
  if (const std::vector<int64_t>& counts = split.stage_layers; !counts.empty()) {
    require(std::ssize(counts) == stages && std::reduce(counts.begin(), counts.end()) == layers,
            "the stages' layers are not those of this model and pipeline");
    return {std::reduce(counts.begin(), counts.begin() + stage), counts[stage]};
  }
  if (split.any_depth) {
    const int64_t first = stage * layers / stages;
    return {first, (stage + 1) * layers / stages - first};
  }
  std::vector<int64_t> per_rank(place.ranks, 0);
  per_rank.front() = split.first_stage_layers;
  if (split.last_stage_layers > 0) per_rank.back() = split.last_stage_layers;
  const int64_t left = layers - std::reduce(per_rank.begin(), per_rank.end());
  if (const int64_t open = std::count(per_rank.begin(), per_rank.end(), 0); open > 0) {
    std::replace(per_rank.begin(), per_rank.end(), int64_t{0}, left / open);
  }
  for (int64_t& count : per_rank) count /= place.chunks;
  const int64_t per_round = std::reduce(per_rank.begin(), per_rank.end());
  require(per_round * place.chunks == layers, "the layers do not divide among the stages");
  return {place.chunk * per_round + std::reduce(per_rank.begin(), per_rank.begin() + place.rank),
          per_rank[place.rank]};
}

}  // namespace bevatron
