#pragma once

#include <string>

namespace bevatron {

/// The GPUs that can be used here: 0 without a GPU backend or a driver. Never throws.
int gpu_count();

/// Why gpu_count() is 0.
std::string why_no_gpu();

/// Whether it is 0 although the machine seems to have a GPU.
bool has_unusable_gpu();

/// What the GPU backend was built with; empty if this build has none.
std::string gpu_backend_description();

}  // namespace bevatron
