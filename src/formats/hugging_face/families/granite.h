#pragma once

#include "formats/hugging_face/llama_like.h"

// What Granite shares with its mixture of experts.

namespace bevatron::hugging_face {

/// The multipliers and attention_bias.
void read_granite(const JsonField& config, ModelSpec& model);
void write_granite(const ModelSpec& model, OrderedJson& config);
bool has_multipliers(const ModelSpec& model);

}  // namespace bevatron::hugging_face
