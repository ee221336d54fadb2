#pragma once

#include "formats/hugging_face/family.h"

// The parts of families that have RMSNorm, SwiGLU and rotary positions under LLaMA's keys.

namespace bevatron::hugging_face {

/// What a family's configuration class has where config.json lacks a key.
struct DefaultSizes {
  int64_t ffn_hidden = 0;
  int64_t kv_groups = 0;  ///< 0 for as many as there are heads.
  int64_t vocab_size = 0;
  int64_t max_positions = 0;
  int64_t head_size = 0;  ///< 0 divides the hidden size among the heads.
};

/// With LLaMA's names for the tensors, and none of the functions.
Family llama_like(std::string_view model_type, std::string_view class_name);

// What those functions have in common. Biases and windows are left to each family.
ModelSpec read_llama_like(const JsonField& config, const DefaultSizes& defaults, bool nested);
void fit_llama_like(ModelSpec& model);
void write_llama_like(const ModelSpec& model, OrderedJson& config);

/// The window of all layers, or 0. The first `full_layers` have none, unless layer_types says
/// which.
int64_t read_window(const JsonField& config, int64_t layers, int64_t full_layers);
void write_window(const ModelSpec& model, OrderedJson& config);
/// The same for families whose window is off without use_sliding_window.
int64_t read_optional_window(const JsonField& config, int64_t layers);
void write_optional_window(const ModelSpec& model, OrderedJson& config);

}  // namespace bevatron::hugging_face
