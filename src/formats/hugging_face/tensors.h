#pragma once

#include <vector>

#include "formats/foreign/foreign_tensor.h"
#include "formats/foreign/importer.h"
#include "formats/hugging_face/config.h"

namespace bevatron::hugging_face {

/// The tensors that transformers holds for the language model alone; the word embeddings come
/// first.
std::vector<ForeignTensor> model_tensors(const ModelConfig& config);

/// What ModelConfig::other_names must be for a folder that holds `found`.
std::set<std::string> other_names_among(const FoundTensors& found, const ModelConfig& config);

/// What transformers holds for a shared expert that is not there: tensors without elements, and
/// any gate on their output.
std::vector<ForeignTensor> empty_tensors(const ModelConfig& config);

}  // namespace bevatron::hugging_face
