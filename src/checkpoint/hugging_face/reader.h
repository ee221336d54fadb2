#pragma once

#include <memory>

#include "checkpoint/checkpoint.h"

namespace bevatron::hugging_face {

std::unique_ptr<Checkpoint> open(const Path& folder);

}  // namespace bevatron::hugging_face
