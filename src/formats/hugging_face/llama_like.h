#pragma once

#include "formats/hugging_face/family.h"
#include "formats/hugging_face/layer_keys.h"
#include "formats/hugging_face/rotary_keys.h"

// The parts of families that have RMSNorm, a gated MLP and rotary positions under LLaMA's keys.

namespace bevatron::hugging_face {

/// What a family's configuration class has where config.json lacks a key.
struct LlamaDefaults {
  int64_t layers = 32;
  int64_t hidden = 4096;
  int64_t ffn_hidden = 11008;
  int64_t heads = 32;
  int64_t kv_groups = 0;  ///< 0 for as many as there are heads.
  int64_t head_size = 0;  ///< 0 divides the hidden size among the heads.
  int64_t vocab_size = 32000;
  int64_t max_positions = 2048;
  double norm_epsilon = 1e-6;
  bool tied_output = false;
  std::optional<int64_t> padding_id;
  const char* head_size_key = "head_dim";  ///< For the part of a head that `rotary` is about.
  const char* activation_key = "hidden_act";
  Activation activation = Activation::silu;
  RotaryKeys rotary;
};

/// What a family adds to LLaMA's keys. Biases and windows are left to these.
struct OwnKeys {
  std::function<void(const JsonField& config, ModelSpec& model)> read;
  std::function<void(const ModelSpec& model, OrderedJson& config)> write;
};

/// With LLaMA's names for the tensors, and every function but `suits`.
Family llama_like(std::string_view model_type, std::string_view class_name,
                  const LlamaDefaults& defaults, const OwnKeys& own);

/// Adds the names of the norms on queries and keys.
void name_query_key_norms(Family& family);
/// Gives the names of Gemma and OLMo to the norms, where some follow a branch.
void name_output_norms(Family& family);

}  // namespace bevatron::hugging_face
