#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "base/log.h"
#include "ops/trial.h"

// All that the rest of the program sees of CUDA. It exists in every build, and needs no driver.

namespace bevatron::cuda {

struct GpuSurvey {
  int count = 0;         ///< The GPUs that this process can train on.
  std::string why_none;  ///< A clause, such as "no NVIDIA driver is installed".
  /// Whether there seems to be a GPU which something keeps us from using.
  bool goes_unused = false;
};

GpuSurvey survey_gpus();

struct CudaOptions {
  /// Whether attention's backward pass must give the same bits each time, which is slower.
  bool deterministic = false;
  /// Whether a slower way is taken where cuDNN or cuBLASLt is missing, gives a wrong result or
  /// declines what it should take. Otherwise each of those is an error.
  bool may_fall_back = true;
};

/// Makes the GPU with this index the calling thread's. Throws if it or cuBLASLt cannot be opened.
std::unique_ptr<Backend> make_cuda_backend(int index, const CudaOptions& options, const Log& log);

/// What it was built with, such as "CUDA 13.0, cuDNN, sm_80 sm_90"; empty without the backend.
std::string build_description();

/// The checks of every backend, again on aligned operands, and on the shapes that take the
/// libraries' own paths.
std::vector<Check> gpu_checks();

}  // namespace bevatron::cuda
