#pragma once

#include <string>

namespace bevatron {

/// The GPUs that can be used here: 0 without a GPU backend or a driver. Never throws.
int gpu_count();

/// What the GPU backend was built with; empty if this build has none.
std::string gpu_backend_description();

}  // namespace bevatron
