#include "formats/hugging_face/wrapper.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>

#include "base/error.h"

namespace bevatron::hugging_face {
namespace {

constexpr Wrapper kWrappers[] = {
    {.model_type = "gemma3", .text_type = "gemma3_text", .ties_by_default = true},
    {.model_type = "qwen3_5", .text_type = "qwen3_5_text", .carries_beside_text = true},
    {.model_type = "qwen3_5_moe", .text_type = "qwen3_5_moe_text", .carries_beside_text = true},
};

constexpr std::string_view kPlainPrefix = "model.";
constexpr std::string_view kNewPrefix = "model.language_model.";
/// Before transformers 4.52 the wrapper held the decoder with its head.
constexpr std::string_view kOldWrapping = "language_model.";
constexpr std::string_view kOldPrefix = "language_model.model.";

}  // namespace

std::span<const Wrapper> wrappers() { return kWrappers; }

const Wrapper* find_wrapper(std::string_view model_type) {
  const Wrapper* found = std::ranges::find(kWrappers, model_type, &Wrapper::model_type);
  return found != std::end(kWrappers) ? found : nullptr;
}

Json decoder_settings(const Json& config) {
  const Json type = config.value("model_type", Json());
  const Wrapper* wrapper = type.is_string() ? find_wrapper(type.get<std::string>()) : nullptr;
  if (wrapper == nullptr) return config;
  Json text = config.value("text_config", Json());
  if (!text.is_object() && !text.is_null()) fail("`text_config` must be an object");
  text["model_type"] = wrapper->text_type;
  // The output layer is the wrapper's, and Gemma's leaves out the cap of its text model.
  Json& ties = text["tie_word_embeddings"];
  ties = config.value("tie_word_embeddings", Json(wrapper->ties_by_default || ties == true));
  text.erase("final_logit_softcapping");
  return text;
}

bool is_carried(std::string_view tensor) {
  if (tensor.starts_with(kPlainPrefix)) tensor.remove_prefix(kPlainPrefix.size());
  return std::ranges::any_of(
      std::array{"vision_tower.", "multi_modal_projector.", "visual.", "mtp."},
      [&](const char* module) { return tensor.starts_with(module); });
}

std::string_view wrapped_prefix_of(std::string_view tensor) {
  for (const std::string_view prefix : {kNewPrefix, kOldPrefix, kOldWrapping}) {
    if (tensor.starts_with(prefix) && !tensor.ends_with("lm_head.weight")) return prefix;
  }
  return {};
}

std::string name_without_wrapper(std::string_view tensor) {
  if (const std::string_view prefix = wrapped_prefix_of(tensor); !prefix.empty()) {
    return std::string(kPlainPrefix).append(tensor.substr(prefix.size()));
  }
  return std::string(tensor.substr(tensor.starts_with(kOldWrapping) ? kOldWrapping.size() : 0));
}

std::string name_in_wrapper(std::string_view tensor, std::string_view prefix) {
  if (prefix == kOldPrefix) return std::string(kOldWrapping).append(tensor);
  if (prefix.empty() || !tensor.starts_with(kPlainPrefix)) return std::string(tensor);
  return std::string(prefix).append(tensor.substr(kPlainPrefix.size()));
}

}  // namespace bevatron::hugging_face
