#pragma once

#include <cmath>
#include <cstdint>
#include <numeric>
#include <span>
#include <string>

#include "tensor/tensor.h"

namespace bevatron::retrieval {

/// Turns texts into vectors that lie close together if the texts are alike.
class Embedder {
 public:
  virtual ~Embedder() = default;

  /// fp32 [texts, size] in host memory. A row depends on its own text alone.
  virtual Tensor embed(std::span<const std::string> texts) = 0;
};

/// Leaves a vector of zeros as it is.
inline void scale_to_unit_length(std::span<float> vector) {
  const double squares = std::inner_product(vector.begin(), vector.end(), vector.begin(), 0.0);
  const auto factor = static_cast<float>(squares > 0 ? 1 / std::sqrt(squares) : 0);
  for (float& value : vector) value *= factor;
}

}  // namespace bevatron::retrieval
