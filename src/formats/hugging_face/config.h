#pragma once

#include <array>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "checkpoint/json_fields.h"
#include "data/tokenizer.h"
#include "formats/hugging_face/family.h"
#include "formats/hugging_face/quantization.h"
#include "formats/hugging_face/wrapper.h"
#include "models/spec.h"

// Between config.json and ModelSpec.

namespace bevatron::hugging_face {

inline constexpr std::string_view kConfigName = "config.json";
inline constexpr std::string_view kProcessorName = "processor_config.json";
inline constexpr std::string_view kImageProcessorName = "preprocessor_config.json";
inline constexpr std::string_view kVideoProcessorName = "video_preprocessor_config.json";

/// The first two are transformers' own classes; the others come with their code.
enum class VisionLayout { llava, internvl, internvl_chat, nvlm };
inline constexpr std::array<std::string_view, 4> kVisionModelTypes{"llava", "internvl",
                                                                   "internvl_chat", "NVLM_D"};
/// Fixed in transformers' InternVL.
inline constexpr double kInternVlQueryKeyEpsilon = 1e-6;

struct ModelConfig {
  const Family* family = &families().front();
  ModelSpec model;
  VisionLayout layout = VisionLayout::llava;  ///< These two are for a model with a vision part.
  int64_t padding_heads = 0;                  ///< Zeros, stored after the tower's own.
  const Wrapper* wrapper = nullptr;           ///< What the decoder lies in, if anything.
  Quantization quantization;
  std::set<std::string>
      other_names;           ///< The `theirs` of those Family::other_names that are in use.
  int64_t draft_layers = 0;  ///< How many more than the model's its folder may hold.
};

/// Understands the spellings of transformers 4 and 5. What we cannot compute is refused by name.
ModelConfig read_config(const Path& file);
/// A language model's part of `file`.
ModelConfig read_decoder_config(const JsonField& config, const Path& file);

/// The model of transformers that can compute exactly what `model` does, given rearranged weights:
/// it may have more biases, positions or key-value heads, plain gains for zero-centred ones, and
/// half-split rotary pairs. Where there is none, a UsageError says why. The family `origin` is
/// tried first.
ModelConfig nearest_config(const ModelSpec& model, std::string_view origin);

std::string_view model_type(const ModelConfig& config);

/// config.json, in both spellings.
OrderedJson config_json(const ModelConfig& config, DType dtype, const DeclaredIds& ids);

}  // namespace bevatron::hugging_face
