#include "pipeline/schedule.h"

#include <algorithm>

#include "models/execution.h"

namespace bevatron {
namespace {

/// Microbatches go through all chunks in groups of this many. A group as large as the pipeline just
/// fills it; where those do not come out even, one group of all still never deadlocks.
int group_size(const PipelineShape& shape) {
  return shape.microbatches % shape.ranks == 0 ? shape.ranks : shape.microbatches;
}

/// Appends a rank's pass number `index` in one direction, with the messages around it.
void append_pass(std::vector<Action>& actions, const PipelineShape& shape, int rank, int index,
                 bool forward) {
  const int group = group_size(shape);
  const int microbatch = index / (group * shape.chunks) * group + index % group;
  const int round = index / group % shape.chunks;
  const StagePlace place{rank, shape.ranks, forward ? round : shape.chunks - 1 - round,
                         shape.chunks};
  const auto add = [&](ActionKind kind) { actions.push_back({kind, microbatch, place.chunk}); };
  if (forward) {
    if (!place.is_first()) add(ActionKind::receive_activations);
    add(ActionKind::forward);
    if (!place.is_last()) add(ActionKind::send_activations);
  } else {
    if (!place.is_last()) add(ActionKind::receive_gradients);
    add(ActionKind::backward);
    if (!place.is_first()) add(ActionKind::send_gradients);
  }
}

}  // namespace

std::vector<Action> training_schedule(const PipelineShape& shape, int rank) {
  const int passes = shape.microbatches * shape.chunks;
  const int later_ranks = shape.ranks - 1 - rank;
  const int ahead =
      shape.chunks == 1 ? later_ranks : 2 * later_ranks + (shape.chunks - 1) * group_size(shape);
  const int warmup = std::min(ahead, passes);
  std::vector<Action> actions;
  for (int index = 0; index < passes + warmup; ++index) {
    if (index < passes) append_pass(actions, shape, rank, index, true);
    if (index >= warmup) append_pass(actions, shape, rank, index - warmup, false);
  }
  return actions;
}

std::vector<Action> evaluation_schedule(const PipelineShape& shape, int rank) {
  std::vector<Action> actions;
  for (int index = 0; index < shape.microbatches * shape.chunks; ++index) {
    append_pass(actions, shape, rank, index, true);
  }
  return actions;
}

}  // namespace bevatron
