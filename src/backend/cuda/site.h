#pragma once

#include <set>
#include <string>

#include "backend/backend.h"
#include "backend/cuda/gpu.h"
#include "base/log.h"

namespace bevatron::cuda {

/// What the parts of the backend share.
struct Site {
  Backend& backend;  ///< For memory and for the simple ops.
  Gpu& gpu;
  Log log;
  std::set<std::string> warned;

  /// A matrix whose rows start on 16 bytes, whatever their length.
  Tensor aligned(DType dtype, Shape shape) const;
  /// An aligned copy, in `dtype`.
  Tensor converted(const Tensor& tensor, DType dtype) const;
  void warn_once(const std::string& warning);
};

}  // namespace bevatron::cuda
