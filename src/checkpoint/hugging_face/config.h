#pragma once

#include <optional>
#include <string_view>

#include "checkpoint/json_fields.h"
#include "models/gpt/config.h"

// Between config.json and GptConfig.

namespace bevatron::hugging_face {

inline constexpr std::string_view kConfigName = "config.json";

enum class Architecture { gpt2, llama, mistral, qwen2 };

struct ModelConfig {
  Architecture architecture = Architecture::gpt2;
  GptConfig model;
};

/// Understands the spellings of transformers 4 and 5. What we cannot compute is refused by name.
ModelConfig read_config(const Path& file);

/// The model of transformers that can compute exactly what `model` does, given rearranged weights:
/// it may have more biases, positions or key-value heads, and has plain gains and half-split
/// rotary pairs. Where there is none, a UsageError says why.
ModelConfig nearest_config(const GptConfig& model);

struct SpecialIds {
  std::optional<int32_t> bos;
  std::optional<int32_t> eos;
};

/// The text of config.json, in both spellings.
JsonText config_json(const ModelConfig& config, DType dtype, const SpecialIds& ids);

}  // namespace bevatron::hugging_face
