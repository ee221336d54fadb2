#pragma once

#include <functional>
#include <vector>

#include "formats/foreign/foreign_tensor.h"
#include "formats/gguf/architecture.h"

namespace bevatron::gguf {

/// A tensor of llama.cpp's, in terms of ours.
struct GraphTensor {
  ForeignTensor rows;
  bool is_exact = false;  ///< llama.cpp wants it in fp32.
  /// Each changes all of its values in place, as one fp32 matrix.
  std::vector<std::function<void(const Tensor&)>> edits;
};

/// The word embeddings come first.
std::vector<GraphTensor> graph_tensors(const ModelSpec& model, const Architecture& architecture);

}  // namespace bevatron::gguf
