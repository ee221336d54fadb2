#pragma once

#include <vector>

#include "formats/foreign/foreign_tensor.h"
#include "formats/hugging_face/config.h"

namespace bevatron::hugging_face {

/// The tensors that transformers holds for the language model alone; the word embeddings come
/// first.
std::vector<ForeignTensor> model_tensors(const ModelConfig& config);

}  // namespace bevatron::hugging_face
