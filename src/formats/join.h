#pragma once

#include <memory>

#include "checkpoint/checkpoint.h"

namespace bevatron {

/// The language model of `decoder` with the vision tower in `tower_folder`, which holds a Hugging
/// Face tower or an image model of any format. It has no projector and no training state.
std::unique_ptr<Checkpoint> join_tower(std::unique_ptr<Checkpoint> decoder,
                                       const Path& tower_folder, const Log& log);

}  // namespace bevatron
