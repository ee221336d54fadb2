#pragma once

#include <memory>
#include <vector>

#include "backend/backend.h"
#include "comm/placement.h"
#include "config/runtime_config.h"
#include "ops/trial.h"

namespace bevatron {

/// The backend that the flags choose for a model of type `dtype`, with this rank's GPU or its share
/// of the cores.
std::unique_ptr<Backend> make_backend(const RuntimeConfig& runtime, DType dtype, const Log& log,
                                      const Placement& placement = {});

struct SelftestSubjects {
  /// The same device once for each set of kernels that it can run.
  std::vector<std::unique_ptr<Backend>> backends;
  std::vector<Check> checks;
  bool is_gpu = false;
};

SelftestSubjects selftest_subjects(const RuntimeConfig& runtime, const Log& log);

}  // namespace bevatron
