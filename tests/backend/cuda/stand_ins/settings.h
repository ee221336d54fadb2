#pragma once

#include <cstdint>
#include <vector>

#include "backend/cuda/host_gpu.h"

namespace bevatron::stand_in {

/// What the environment says of the machine; see docs/developers/streams.md.
struct Settings {
  static Settings from_environment();

  std::vector<int> gpus;  ///< The machine's number for each GPU that this process sees.
  int64_t memory = 0;     ///< Of each, in bytes.
  cuda::HostMachine::Fault fault = cuda::HostMachine::Fault::none;
};

}  // namespace bevatron::stand_in
