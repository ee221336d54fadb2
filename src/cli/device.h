#pragma once

#include <memory>
#include <vector>

#include "backend/backend.h"
#include "cli/config/runtime_config.h"
#include "comm/launch.h"

namespace bevatron {

/// The backend that the flags choose, with this rank's share of the cores.
std::unique_ptr<Backend> make_backend(const RuntimeConfig& runtime,
                                      const Placement& placement = {});

/// The same device once for each set of kernels that it can run.
std::vector<std::unique_ptr<Backend>> make_backend_variants(const RuntimeConfig& runtime);

}  // namespace bevatron
