#pragma once

#include <optional>

#include "base/log.h"
#include "formats/foreign/foreign_tensor.h"
#include "formats/hugging_face/config.h"

// What LLaVA, InternVL and NVLM add to the folder of a language model.

namespace bevatron::hugging_face {

/// How the names of the language model's tensors start.
inline constexpr std::string_view kDecoderPrefix = "language_model.";

/// Nothing if `config`, the content of `file`, describes no image model.
std::optional<ModelConfig> read_vision_config(const JsonField& config, const Path& file);
/// The same for a tower alone, or beside CLIP's or SigLIP's text encoder. The result has no decoder
/// and no projector.
std::optional<ModelConfig> read_lone_tower_config(const JsonField& config, const Path& file);

/// How the model's own processor feeds it, as far as its folder says. Refuses the steps
/// that an ImageFormat cannot hold.
ImageFormat read_image_format(const ModelConfig& config, const Path& folder);

/// Changes the vision part of `config` to the nearest that a layout holds, as nearest_config does.
void choose_vision_layout(ModelConfig& config);
/// The text of config.json, around that of the language model.
OrderedJson vision_config_json(const ModelConfig& config, const OrderedJson& decoder,
                               int32_t image_id);
/// Writes the settings of transformers' processor for `format`, where the layout has one.
void write_processor(const ModelConfig& config, const ImageFormat& format, const Path& folder);
/// The token that stands for an image's embeddings in the layout's processor.
std::string_view image_token(VisionLayout layout);

/// The tensors of tower and projector, under the names that we write.
std::vector<ForeignTensor> vision_model_tensors(const ModelConfig& config);
/// That name for a key of any version of transformers. The language model's tensors get the names
/// that they would have alone, and those that no model here uses get an empty one.
std::string canonical_name(std::string_view key, const ModelConfig& config);

}  // namespace bevatron::hugging_face
