#pragma once

#include <string_view>

#include "checkpoint/checkpoint.h"
#include "checkpoint/json_fields.h"

// A checkpoint's settings as JSON. The names are part of the native format.

namespace bevatron {

OrderedJson settings_json(const ModelSpec& model);
OrderedJson settings_json(const TrainingState& state);
OrderedJson settings_json(const ChatTemplate& format);
OrderedJson settings_json(const ImageFormat& format);
ModelSpec parse_model(const JsonField& fields);
TrainingState parse_training_state(const JsonField& fields);
ChatTemplate parse_chat_template(const JsonField& fields);
ImageFormat parse_image_format(const JsonField& fields);
/// A list of three finite numbers.
PerChannel parse_per_channel(const JsonField& field);

std::string_view setting_name(Activation activation);
std::string_view setting_name(PositionKind positions);
std::string_view setting_name(TokenizerKind kind);
TokenizerKind parse_tokenizer_kind(const JsonField& field);

/// Refuses sizes that no model can have, so that later arithmetic on them is safe.
void check_model_sizes(const ModelSpec& model, const Path& origin);
void check_vision_sizes(const VisionConfig& vision, const Path& origin);

}  // namespace bevatron
