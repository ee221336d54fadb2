#pragma once

#include "checkpoint/json_fields.h"
#include "models/spec.h"

// Keys of config.json that several families spell alike.

namespace bevatron::hugging_face {

/// The function itself, which a gated MLP applies to its gate.
Activation read_activation_key(const JsonField& config, const char* key, Activation fallback);
const char* activation_key_value(Activation activation);

/// attention_bias, which covers the four matrices of attention. The MLP's must have been read.
void read_attention_bias(const JsonField& config, ModelSpec& model, bool fallback = false);
void write_attention_bias(const ModelSpec& model, OrderedJson& config);

/// sliding_window, or `fallback` if it is absent. Null means none, which is 0.
int64_t window_size(const JsonField& config, int64_t fallback);
void write_window_size(const ModelSpec& model, OrderedJson& config);
/// The layers that layer_types, if it is there, calls `kind`. The rest must be full_attention.
std::optional<LayerSet> listed_layers(const JsonField& config, int64_t layers,
                                      std::string_view kind);
/// Gives the layers that `window`, apart from those that layer_types, or else `usually_full`,
/// names.
void read_layer_types(const JsonField& config, int64_t window, const LayerSet& usually_full,
                      ModelSpec& model);
/// Also writes sliding_window.
void write_layer_types(const ModelSpec& model, OrderedJson& config);
/// The same where the window is off without use_sliding_window, as in Qwen.
void read_optional_window(const JsonField& config, ModelSpec& model);
void write_optional_window(const ModelSpec& model, OrderedJson& config);

}  // namespace bevatron::hugging_face
