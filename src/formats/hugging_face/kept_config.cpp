#include "formats/hugging_face/kept_config.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/text.h"

namespace bevatron::hugging_face {
namespace {

constexpr const char* kTextConfig = "text_config";

/// Less the keys that name a path, code, a tokenizer or a quantization, which the export may not
/// have.
Json source_config(const Heritage& heritage) {
  const std::string name(kConfigName);
  const auto file = heritage.files.find(name);
  if (file == heritage.files.end()) return Json::object();
  Json config = parse_json(decode_text(file->second, name), name);
  if (!config.is_object()) return Json::object();
  for (const char* key : {"_name_or_path", "auto_map", "tokenizer_class", kQuantizationKey}) {
    config.erase(key);
    for (Json& part : config) {
      if (part.is_object()) part.erase(key);
    }
  }
  return config;
}

std::optional<std::pair<const Family*, ModelSpec>> meaning_of(const Json& config) {
  try {
    const ModelConfig read =
        read_decoder_config(JsonField::parse(decoder_settings(config).dump(), ""), {});
    return std::pair(read.family, read.model);
  } catch (const Error&) {
    return std::nullopt;
  }
}

/// `wrapping` with `text` as its decoder.
Json wrapped(Json wrapping, Json text) {
  text.erase("architectures");
  wrapping["tie_word_embeddings"] = text.at("tie_word_embeddings");
  wrapping[kTextConfig] = std::move(text);
  return wrapping;
}

/// Which channels follow an image's rows and columns makes no difference to text.
void keep_image_rotation(Json& text, const Json& source) {
  for (const char* place : {"rope_scaling", "rope_parameters"}) {
    const Json rope = source.value(place, Json());
    for (const auto& [key, value] : rope.items()) {
      for (const char* spelling : {"rope_scaling", "rope_parameters"}) {
        if (key.starts_with("mrope") && text.value(spelling, Json()).is_object()) {
          text[spelling][key] = value;
        }
      }
    }
  }
}

Json with_harmless_keys(Json text, const Json& source) {
  const auto meaning = meaning_of(text);
  for (const auto& [key, value] : source.items()) {
    if (text.emplace(key, value).second && meaning_of(text) != meaning) text.erase(key);
  }
  keep_image_rotation(text, source);
  return text;
}

/// Adds the keys that `source` lacks, so that transformers 4 and 5 both read it.
Json in_both_spellings(const Json& source, Json ours) {
  ours.update(source);
  keep_image_rotation(ours, source);
  return meaning_of(ours) == meaning_of(source) ? ours : source;
}

/// Each is null, an id or a list of them.
bool has_all_ids(const Json& ids, const Json& wanted) {
  return std::all_of(wanted.begin(), wanted.end(), [&](const Json& id) {
    return std::find(ids.begin(), ids.end(), id) != ids.end();
  });
}

/// A wrapper and its decoder share these between them, so none is added there.
void update_type_and_ids(Json& part, const Json& ours, bool adds) {
  const bool lacks_type = adds && !part.contains("dtype") && !part.contains("torch_dtype");
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (lacks_type || (part.contains(key) && !part[key].is_null())) part[key] = ours.at(key);
  }
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
    const Json given = part.contains(key) ? part[key] : Json();
    const Json& ids = ours.at(key);
    if (!has_all_ids(ids, given) || (adds && !has_all_ids(given, ids))) part[key] = ids;
  }
}

}  // namespace

std::optional<JsonField> source_settings(const Heritage& heritage, bool decoder_only) {
  const std::string name(kConfigName);
  const auto file = heritage.files.find(name);
  if (file == heritage.files.end()) return std::nullopt;
  return JsonField::parse(decoder_only ? decoder_settings(source_config(heritage)).dump()
                                       : decode_text(file->second, name),
                          name);
}

std::string source_type(const Heritage& heritage) {
  const Json type = source_config(heritage).value("model_type", Json());
  return type.is_string() ? type.get<std::string>() : "";
}

const Wrapper* wrapper_to_keep(const Heritage& heritage, const ModelConfig& config) {
  const Wrapper* wrapper = find_wrapper(source_type(heritage));
  if (wrapper == nullptr || config.model.vision) return nullptr;
  const Json ours = config_json(config, DType::f32, {});
  return meaning_of(wrapped(source_config(heritage), ours)) == meaning_of(ours) ? wrapper : nullptr;
}

OrderedJson with_kept_keys(const OrderedJson& ours, const ModelConfig& config,
                           const Heritage& heritage) {
  const Json own = ours;
  const Json whole = source_config(heritage);
  const Json text = decoder_settings(whole);
  if (text.value("model_type", Json()) != own.at("model_type")) return ours;
  const bool is_wrapped = config.wrapper != nullptr;
  Json kept = is_wrapped ? whole : text;
  if (meaning_of(text) != meaning_of(own)) {
    kept = with_harmless_keys(own, text);
    if (is_wrapped) kept = wrapped(whole, kept);
  } else if (!is_wrapped) {
    kept = in_both_spellings(text, own);
  }
  update_type_and_ids(kept, own, !is_wrapped);
  if (is_wrapped) {
    if (kept.contains(kTextConfig)) update_type_and_ids(kept[kTextConfig], own, false);
  } else {
    kept["architectures"] = own.at("architectures");  // The source may have had another head.
  }
  return kept;
}

}  // namespace bevatron::hugging_face
