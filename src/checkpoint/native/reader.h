#pragma once

#include <memory>

#include "checkpoint/checkpoint.h"

namespace bevatron {

std::unique_ptr<Checkpoint> open_native_checkpoint(const Path& folder);

}  // namespace bevatron
