#pragma once

#include "base/log.h"
#include "checkpoint/checkpoint.h"
#include "formats/hugging_face/config.h"

namespace bevatron::hugging_face {

inline constexpr const char* kGenerationConfig = "generation_config.json";

/// AutoTokenizer applies Qwen2's rules to any vocabulary that lies beside a Qwen2 model. Where
/// those are not the tokenizer's, this gives the LLaMA that computes the same, or refuses.
ModelConfig fitted_to_tokenizer(ModelConfig config, const std::optional<TokenizerSpec>& spec);

/// Writes the files from which AutoTokenizer makes the same tokenizer beside that model, and the
/// ids at which generation stops. Returns the ids for config.json.
DeclaredIds write_tokenizer(const CheckpointInfo& info, const ModelConfig& config,
                            const Path& folder, const Log& log);

}  // namespace bevatron::hugging_face
