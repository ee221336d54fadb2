#pragma once

#include <memory>

#include "checkpoint/checkpoint.h"

namespace bevatron {

/// The tensors of `checkpoint` under `info`, whose model must have the same tensors.
std::unique_ptr<Checkpoint> amend(std::unique_ptr<Checkpoint> checkpoint, CheckpointInfo info);

}  // namespace bevatron
