#include "cli/gpus.h"

#include "backend/cuda/gpus.h"

namespace bevatron {

int gpu_count() { return cuda::survey_gpus().count; }

std::string gpu_backend_description() { return cuda::build_description(); }

}  // namespace bevatron
