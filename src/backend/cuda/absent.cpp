// Stands in for the rest of this folder in a build without CUDA.

#include "backend/cuda/gpus.h"

namespace bevatron::cuda {

GpuSurvey survey_gpus() {
  return {.why_none =
              "this build has no CUDA backend (it needs the CUDA toolkit; see docs/guides/gpu.md)"};
}

std::unique_ptr<Backend> make_cuda_backend(int /*index*/, const CudaOptions& /*options*/,
                                           const Log& /*log*/) {
  fail("{}", survey_gpus().why_none);
}

std::string build_description() { return {}; }

std::vector<Check> gpu_checks() { return {}; }

}  // namespace bevatron::cuda
