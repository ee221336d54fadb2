#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "backend/backend.h"
#include "ops/trial.h"

namespace bevatron::selftest {

struct Result {
  std::string backend;
  std::string_view op;
  DType dtype = DType::f32;
  /// The worst difference from the reference, as a share of what rounding may explain.
  double error = 0;
  std::string detail;  ///< Where that difference is, or why the op did not run.

  bool passed() const { return error <= 1; }
};

/// Runs every op, in fp32, bf16 and fp16, on each backend and on the reference.
std::vector<Result> compare_with_reference(std::span<Backend* const> backends,
                                           const std::vector<Check>& checks = all_checks());

}  // namespace bevatron::selftest
