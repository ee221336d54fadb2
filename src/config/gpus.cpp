#include "config/gpus.h"

#include "backend/cuda/gpus.h"

namespace bevatron {

int gpu_count() { return cuda::survey_gpus().count; }

std::string why_no_gpu() { return cuda::survey_gpus().why_none; }

bool has_unusable_gpu() { return cuda::survey_gpus().goes_unused; }

std::string gpu_backend_description() { return cuda::build_description(); }

}  // namespace bevatron
