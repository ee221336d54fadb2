#pragma once

#include <memory>

#include "checkpoint/checkpoint.h"

namespace bevatron::hugging_face {

std::unique_ptr<Checkpoint> open(const Path& folder, const Log& log);

/// Whether the weights are there, with every shard.
bool holds_weights(const Path& folder);
/// A checkpoint that has its info() and no tensors.
std::unique_ptr<Checkpoint> open_without_weights(const Path& folder, const Log& log);
/// Throws what open() would, as far as that does not depend on the weights.
void check_supported(const Path& folder);

/// A checkpoint of nothing but model.vision->tower. Null if `folder` holds something else.
std::unique_ptr<Checkpoint> open_lone_tower(const Path& folder);

}  // namespace bevatron::hugging_face
