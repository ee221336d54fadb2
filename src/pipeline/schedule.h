#pragma once

#include <vector>

namespace bevatron {

enum class ActionKind {
  receive_activations,
  forward,
  send_activations,
  receive_gradients,
  backward,
  send_gradients,
  // These start a receive ahead of the action that waits for it. See message_order.h.
  expect_activations,
  expect_gradients,
};

struct Action {
  ActionKind kind;
  int microbatch;
  int chunk;

  bool operator==(const Action&) const = default;
};

struct PipelineShape {
  int ranks = 1;
  int chunks = 1;  ///< Per rank.
  int microbatches = 1;
  int group = 0;  ///< As PipelineSplit::microbatch_group.
};

/// Microbatches go through all chunks in groups of this many, and the last group may be smaller.
/// It is the first size from `shape.group` on that leaves every group enough to fill the pipeline,
/// or else one group of all.
int microbatch_group_size(const PipelineShape& shape);

/// One rank's actions for a training step: one forward, one backward once the pipeline is full,
/// interleaved where there are several chunks. Receives block and sends do not.
std::vector<Action> training_schedule(const PipelineShape& asked, int rank);

/// The same without backward passes.
std::vector<Action> evaluation_schedule(const PipelineShape& asked, int rank);

}  // namespace bevatron
