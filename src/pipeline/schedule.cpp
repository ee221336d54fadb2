#include "pipeline/schedule.h"

#include <algorithm>

#include "models/execution.h"

namespace bevatron {
namespace {

PipelineShape with_group_settled(PipelineShape shape) {
  shape.group = microbatch_group_size(shape);
  return shape;
}

/// Appends a rank's pass number `index` in one direction, with the messages around it.
void append_pass(std::vector<Action>& actions, const PipelineShape& shape, int rank, int index,
                 bool forward) {
  const int first = index / (shape.group * shape.chunks) * shape.group;
  const int members = std::min(shape.group, shape.microbatches - first);
  const int within = index - first * shape.chunks;
  const int microbatch = first + within % members;
  const int round = within / members;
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

int microbatch_group_size(const PipelineShape& shape) {
  for (int size = std::max(shape.group, shape.ranks); size < shape.microbatches; ++size) {
    const int left = shape.microbatches % size;
    if (left == 0 || left >= shape.ranks) return size;
  }
  return shape.microbatches;
}

std::vector<Action> training_schedule(const PipelineShape& asked, int rank) {
  const PipelineShape shape = with_group_settled(asked);
  const int passes = shape.microbatches * shape.chunks;
  const int later_ranks = shape.ranks - 1 - rank;
  const int ahead =
      shape.chunks == 1 ? later_ranks : 2 * later_ranks + (shape.chunks - 1) * shape.group;
  const int warmup = std::min(ahead, passes);
  std::vector<Action> actions;
  for (int index = 0; index < passes + warmup; ++index) {
    if (index < passes) append_pass(actions, shape, rank, index, true);
    if (index >= warmup) append_pass(actions, shape, rank, index - warmup, false);
  }
  return actions;
}

std::vector<Action> evaluation_schedule(const PipelineShape& asked, int rank) {
  const PipelineShape shape = with_group_settled(asked);
  std::vector<Action> actions;
  for (int index = 0; index < shape.microbatches * shape.chunks; ++index) {
    append_pass(actions, shape, rank, index, true);
  }
  return actions;
}

}  // namespace bevatron
