#pragma once

#include <string_view>

#include "checkpoint/heritage.h"
#include "formats/hugging_face/config.h"

namespace bevatron::hugging_face {

/// The config.json that the model came with, less any wrapper if `decoder_only`.
std::optional<JsonField> source_settings(const Heritage& heritage, bool decoder_only = false);

/// The model_type of the folder that the model came from.
std::string source_type(const Heritage& heritage);

/// The wrapper that the model came in, if there was one and it can still hold `config`.
const Wrapper* wrapper_to_keep(const Heritage& heritage, const ModelConfig& config);

/// `ours`, the config_json of `config`, with every key of the source that leaves the model as it
/// is. If no flag has changed the model, the source's keys keep their values, but for type and ids.
OrderedJson with_kept_keys(const OrderedJson& ours, const ModelConfig& config,
                           const Heritage& heritage);

}  // namespace bevatron::hugging_face
