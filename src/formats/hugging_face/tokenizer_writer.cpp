#include "formats/hugging_face/tokenizer_writer.h"

#include <nlohmann/json.hpp>

#include <sstream>

#include "base/text.h"
#include "checkpoint/heritage.h"
#include "data/declared_ids.h"
#include "data/tokenizers/auto_tokenizer.h"
#include "data/tokenizers/bpe_files.h"
#include "data/tokenizers/documents.h"
#include "data/tokenizers/spelling.h"
#include "formats/hugging_face/chat_writer.h"
#include "formats/hugging_face/copied_settings.h"

namespace bevatron::hugging_face {
namespace {

constexpr const char* kTokenizerConfig = "tokenizer_config.json";
constexpr const char* kTokenizerJson = "tokenizer.json";
constexpr const char* kEndOfText = "<|endoftext|>";

/// GPT-2's vocabulary spells each byte as a printable character. With no merges, that is a
/// tokenizer of bytes.
std::string byte_vocabulary() {
  OrderedJson vocabulary;
  for (int byte = 0; byte < 256; ++byte) {
    vocabulary[byte_level_spelling(static_cast<uint8_t>(byte))] = byte;
  }
  vocabulary[kEndOfText] = 256;
  return json_text(vocabulary);
}

std::string config_text(const OrderedJson& members) {
  return json_text(members, JsonSpacing::lines) + '\n';
}

/// GPT-2's two files as one tokenizer.json, without which some model types load no tokenizer.
std::string byte_level_json(const std::string& vocabulary, const std::string& merge_lines,
                            int32_t end_of_text) {
  std::map<std::string, int64_t> ids;
  for (const auto& [token, id] : JsonField::parse(vocabulary, "the vocabulary").members()) {
    ids.emplace(token, id.as<int64_t>());
  }
  std::vector<std::string> merges;
  std::istringstream lines(merge_lines);
  for (std::string line; std::getline(lines, line);) {
    if (!line.empty() && !line.starts_with("#version")) merges.emplace_back(line);
  }
  const OrderedJson bytes{
      {"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", false}};
  const OrderedJson end{{"id", end_of_text},    {"content", kEndOfText}, {"special", true},
                        {"single_word", false}, {"lstrip", false},       {"rstrip", false},
                        {"normalized", false}};
  const OrderedJson model{{"type", "BPE"}, {"vocab", ids}, {"merges", merges}};
  return config_text({{"version", "1.0"},
                      {"added_tokens", OrderedJson::array({end})},
                      {"normalizer", nullptr},
                      {"pre_tokenizer", bytes},
                      {"post_processor", bytes},
                      {"decoder", bytes},
                      {"model", model}});
}

std::map<std::string, std::string> byte_level_files(const std::string& vocabulary,
                                                    const std::string& merges,
                                                    int32_t end_of_text) {
  return {{"vocab.json", vocabulary},
          {"merges.txt", merges},
          {kTokenizerJson, byte_level_json(vocabulary, merges, end_of_text)},
          {kTokenizerConfig, config_text({{"tokenizer_class", "GPT2Tokenizer"},
                                          {"bos_token", kEndOfText},
                                          {"eos_token", kEndOfText},
                                          {"unk_token", kEndOfText},
                                          {"clean_up_tokenization_spaces", false}})}};
}

/// The generic class runs a model as SentencePiece does. Before version 5 it needs a
/// tokenizer.json.
void add_sentencepiece_files(TokenizerCopy& copy, const TokenizerSpec& spec,
                             const Tokenizer& tokenizer, bool has_images) {
  SentencePieceDescription description = read_sentencepiece(spec.model, spec.kind);
  // An image model's texts begin with the start token under any of Megatron's classes.
  if (has_images && description.bos) description.framing.before_prompt = {*description.bos};
  if (std::string json = sentencepiece_as_json(description); !json.empty()) {
    copy.files[kTokenizerJson] = std::move(json);
  }
  const auto spelling = [&](int32_t id) {
    const auto added = std::ranges::find(description.added_tokens, id, &AddedToken::id);
    return added != description.added_tokens.end() ? added->content
                                                   : description.model.pieces.at(id).text;
  };
  edit_json(copy, kTokenizerConfig, [&](Json& settings) {
    const auto bos = tokenizer.bos();
    settings = {{"tokenizer_class", kGenericClassName},
                {"bos_token", bos ? Json(spelling(*bos)) : Json()},
                {"eos_token", spelling(tokenizer.eod())},
                {"unk_token", spelling(description.model.unknown)},
                {"extra_special_tokens", Json::object()},
                {"additional_special_tokens", Json::array()},
                {"legacy", true},
                {"clean_up_tokenization_spaces", false}};
    if (!description.framing.before_prompt.empty()) settings["add_bos_token"] = true;
    for (Json token : added_tokens_json(description.added_tokens)) {
      const std::string id = token["id"].dump();
      token.erase("id");
      settings["added_tokens_decoder"][id] = token;
    }
  });
}

/// Nothing for a class that is none of those that we know.
std::optional<TokenizerClass> class_in_export(const TokenizerCopy& copy,
                                              std::string_view model_type) {
  const Json declared = copied_settings(copy, kTokenizerConfig).value("tokenizer_class", Json());
  const std::string name = declared.is_string() ? declared.get<std::string>() : "";
  if (!name.empty() && !class_named(name)) return std::nullopt;
  const auto json = copy.files.find(kTokenizerJson);
  return choose_class(name, model_type,
                      json != copy.files.end() && mentions_byte_level(json->second));
}

/// Release 0.1.0 also took it from config.json, where AutoTokenizer does not look.
void name_end_token(TokenizerCopy& copy, const BpeDescription& description) {
  std::string spelling;
  for (const auto& [text, id] : description.vocabulary.ids) {
    if (id == description.eod) spelling = text;
  }
  for (const AddedToken& token : description.added_tokens) {
    if (token.id == description.eod) spelling = token.content;
  }
  edit_json(copy, kTokenizerConfig, [&](Json& settings) {
    if (settings["eos_token"].is_null()) settings["eos_token"] = spelling;
  });
}

/// AutoTokenizer's choice of a class depends on the model's type, which an export can change. Where
/// it would choose other rules, they are spelled out for the generic class.
void keep_rules(TokenizerCopy& copy, const TokenizerSpec& spec, std::string_view model_type) {
  const std::optional<TokenizerClass> chosen = class_in_export(copy, model_type);
  std::vector<std::pair<std::string, std::string>> roles;
  if (spec.kind == TokenizerKind::hugging_face) {
    const Json settings = copied_settings(copy, kTokenizerConfig);
    const BpeDescription description = read_hugging_face_files(spec.model);
    name_end_token(copy, description);
    if (chosen && has_rules_of(*chosen, settings, description)) return;
  } else {
    std::string json;
    AutoTokenizer source = read_auto_tokenizer(spec.model, &json);
    if (chosen == source.type && !source.is_patched) return;
    if (source.type != TokenizerClass::generic || source.is_patched) {
      copy.files[kTokenizerJson] = std::move(json);
    }
    roles = std::move(source.roles);
  }
  edit_json(copy, kTokenizerConfig, [&](Json& settings) {
    settings["tokenizer_class"] = kGenericClassName;
    for (const auto& [key, text] : roles) settings.emplace(key, text);
  });
}

TokenizerCopy exported_files(const TokenizerSpec& spec, const Tokenizer& tokenizer,
                             const ModelConfig& config, const Log& log) {
  TokenizerCopy copy = TokenizerCopy::of(spec);
  if (spec.kind == TokenizerKind::null) {
    log.warn("transformers has nothing like NullTokenizer, so the result has no tokenizer");
  } else if (spec.kind == TokenizerKind::byte) {
    copy.files = byte_level_files(byte_vocabulary(), "#version: 0.2\n", tokenizer.eod());
  } else if (spec.kind == TokenizerKind::gpt2_bpe) {
    copy.files =
        byte_level_files(read_text_file(spec.vocab_file, kMaxTokenizerFileBytes),
                         read_text_file(spec.merge_file, kMaxTokenizerFileBytes), tokenizer.eod());
  } else if (is_sentencepiece(spec.kind)) {
    add_sentencepiece_files(copy, spec, tokenizer, config.model.vision.has_value());
  } else {
    copy.files.erase(std::string(kConfigName));
    if (copy.files.contains(kGenerationConfig) &&
        !is_generation_config(read_text_file(spec.model / kGenerationConfig, kMaxSettingsBytes))) {
      copy.files.erase(kGenerationConfig);
    }
    keep_rules(copy, spec, model_type(config));
  }
  return copy;
}

/// That of a source without a tokenizer, unless its ids have been dropped since.
void restore_generation_config(TokenizerCopy& copy, const Heritage& heritage,
                               const std::vector<int32_t>& stops) {
  const auto file = heritage.files.find(kGenerationConfig);
  if (file == heritage.files.end() || !copy.files.emplace(*file).second) return;
  const Json ends = copied_settings(copy, kGenerationConfig).value("eos_token_id", Json());
  for (const Json& id : ends) {
    if (id.is_number_unsigned() && std::ranges::count(stops, id.get<int32_t>()) == 0)
      copy.files.erase(kGenerationConfig);
  }
}

/// transformers stops only at the ids of generation_config.json, where there is one.
void add_stops(TokenizerCopy& copy, const DeclaredIds& ids, const std::vector<int32_t>& stops) {
  if (!copy.files.contains(kGenerationConfig) && stops == ids.ends) return;
  edit_json(copy, kGenerationConfig, [&](Json& settings) {
    if (settings.empty() && ids.bos) settings["bos_token_id"] = *ids.bos;
    if (!copy.files.contains(kGenerationConfig) && ids.pad) settings["pad_token_id"] = *ids.pad;
    for (const int32_t id : stops) add_stop_id(settings["eos_token_id"], id);
  });
}

bool runs_as(TokenizerClass type, const TokenizerSpec& spec) {
  if (!is_folder(spec.kind)) return spec.kind == TokenizerKind::null;
  const AutoTokenizer source = read_folder_tokenizer(spec);
  const auto* bpe = std::get_if<BpeDescription>(&source.description);
  return source.type == type || (bpe != nullptr && has_rules_of(type, Json::object(), *bpe));
}

}  // namespace

ModelConfig fitted_to_tokenizer(ModelConfig config, const std::optional<TokenizerSpec>& spec) {
  if (model_type(config) != "qwen2" || !spec || runs_as(TokenizerClass::qwen2, *spec))
    return config;
  ModelSpec& model = config.model;
  if (model.attention_window > 0 || model.hidden % model.heads != 0) {
    fail<UsageError>(
        "--to hf: only Qwen2 can compute this model, and beside it AutoTokenizer would give other "
        "ids than its tokenizer does; to export the weights alone, add --tokenizer-type "
        "NullTokenizer --vocab-size {}",
        model.vocab_size - 1);
  }
  model.linear_bias = true;
  config.family = find_family("llama");
  return config;
}

DeclaredIds write_tokenizer(const CheckpointInfo& info, const ModelConfig& config,
                            const Path& folder, const Log& log) {
  DeclaredIds ids = info.declared_ids;
  std::vector<int32_t> stops = ids.all_stops();
  TokenizerCopy copy;
  if (const std::optional<TokenizerSpec>& spec = info.tokenizer) {
    const std::unique_ptr<Tokenizer> tokenizer = make_tokenizer(*spec);
    const int32_t eod = tokenizer->eod();
    ids = declared_ids_with(ids, spec, *spec, *tokenizer);
    if (!ids.bos) ids.bos = tokenizer->bos();
    if (ids.ends.empty()) ids.ends = {eod};
    stops = ids.all_stops();
    if (std::ranges::count(stops, eod) == 0) stops.push_back(eod);
    copy = exported_files(*spec, *tokenizer, config, log);
    if (info.heritage) restore_generation_config(copy, *info.heritage, stops);
    const bool has_qwen_rules =
        model_type(config) == "qwen3_5" || model_type(config).starts_with("qwen3_5_moe");
    if (has_qwen_rules && !runs_as(TokenizerClass::qwen3_5, *spec)) {
      log.warn(
          "beside this model AutoTokenizer applies Qwen3.5's rules to any vocabulary; load this "
          "one with PreTrainedTokenizerFast");
    }
    if (info.chat_template && spec->kind != TokenizerKind::null) {
      add_chat_template(
          copy, *spec, *tokenizer, *info.chat_template,
          spec->kind == TokenizerKind::byte ? kEndOfText : tokenizer->decode({&eod, 1}));
    }
  } else if (info.heritage) {
    restore_generation_config(copy, *info.heritage, stops);
  }
  add_stops(copy, ids, stops);
  copy.write_to(folder);
  return ids;
}

}  // namespace bevatron::hugging_face
