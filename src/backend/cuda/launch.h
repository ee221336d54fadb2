#pragma once

#include <cuda_runtime_api.h>

namespace bevatron::cuda {

struct Kernel;

/// Queues a kernel on the current GPU. One with nothing to do is not queued.
cudaError_t launch_kernel(const Kernel& kernel, cudaStream_t stream);

}  // namespace bevatron::cuda
