#pragma once

#include "formats/hugging_face/llama_like.h"

// What Qwen3.5 shares with its mixture of experts.

namespace bevatron::hugging_face {

void read_qwen3_5(const JsonField& config, ModelSpec& model);
void write_qwen3_5(const ModelSpec& model, OrderedJson& config);
/// Names the tensors of its two mixers, and refuses interleaved rotary channels.
void add_qwen3_5_mixers(Family& family);
bool has_qwen3_5_mixers(const ModelSpec& model);

}  // namespace bevatron::hugging_face
