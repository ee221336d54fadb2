#pragma once

#include "backend/cuda/host_gpu.h"

namespace bevatron::stand_in {

/// The machine of the stand-ins for cuBLASLt and cuDNN, whose work goes onto the runtime's streams.
cuda::HostMachine& library_machine();

}  // namespace bevatron::stand_in
