#pragma once

#include "formats/hugging_face/llama_like.h"

// What Gemma 2 and 3 share.

namespace bevatron::hugging_face {

inline constexpr LlamaDefaults kGemmaDefaults{.layers = 26,
                                              .hidden = 2304,
                                              .ffn_hidden = 9216,
                                              .heads = 8,
                                              .kv_groups = 4,
                                              .head_size = 256,
                                              .vocab_size = 256000,
                                              .max_positions = 8192,
                                              .tied_output = true,
                                              .padding_id = 0,
                                              .activation_key = "hidden_activation",
                                              .activation = Activation::gelu_tanh};

/// Unless layer_types says otherwise, the last layer of each `period` has no window.
void read_gemma(const JsonField& config, int64_t period, ModelSpec& model);
void write_gemma(const ModelSpec& model, OrderedJson& config);

}  // namespace bevatron::hugging_face
