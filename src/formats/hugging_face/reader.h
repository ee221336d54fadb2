#pragma once

#include <memory>

#include "checkpoint/checkpoint.h"

namespace bevatron::hugging_face {

std::unique_ptr<Checkpoint> open(const Path& folder, const Log& log);

/// A checkpoint of nothing but model.vision->tower. Null if `folder` holds something else.
std::unique_ptr<Checkpoint> open_lone_tower(const Path& folder);

}  // namespace bevatron::hugging_face
