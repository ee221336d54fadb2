#include "data/tokenizers/folder_settings.h"

#include <algorithm>

#include "data/tokenizers/bpe_files.h"
#include "data/tokenizers/json_reading.h"

namespace bevatron {
namespace {

using json_reading::checked_id;
using json_reading::field;
using json_reading::read_settings;
using json_reading::reading;
using json_reading::text_field;

// Two names for one list. The first wins.
constexpr const char* kExtraTokens = "extra_special_tokens";
constexpr const char* kAdditionalTokens = "additional_special_tokens";
constexpr const char* kListedTokens = "added_tokens_decoder";

/// `entry` is a text or an object.
AddedToken special_token(const Json& entry) {
  Json fields = entry.is_object() ? entry : Json{{"content", entry}};
  if (!fields.contains("special")) fields["special"] = true;
  return read_added_token(fields, 0);
}

std::string role_in(const Json& settings, const char* key) {
  const Json* entry = field(settings, key);
  return entry != nullptr ? special_token(*entry).content : "";
}

}  // namespace

FolderSettings::FolderSettings(const Path& folder)
    : file_(folder / "tokenizer_config.json"),
      values_(read_settings(file_, kMaxTokenizerSettingsBytes)),
      token_map_(read_settings(folder / "special_tokens_map.json", kMaxTokenizerSettingsBytes)),
      model_config_(read_settings(folder / "config.json")),
      roles_{"bos_token", "eos_token", "unk_token", "sep_token",
             "pad_token", "cls_token", "mask_token"} {
  reading(file_, [&] {
    if (values_.contains(kAdditionalTokens) && values_[kExtraTokens].empty()) {
      values_[kExtraTokens] = values_[kAdditionalTokens];
    }
    if (const Json* listed = field(values_, kListedTokens)) {
      for (const auto& [id, token] : listed->get_ref<const Json::object_t&>()) {
        const int32_t number = checked_id(Json::parse(id), text_field(token, "content"));
        listed_[number] = read_added_token(token, number);
      }
    }
  });
  if (!values_.contains(kListedTokens)) read_older_files(folder);
  if (const Json* named = field(values_, kExtraTokens); named != nullptr && named->is_object()) {
    const Json tokens = *named;
    values_.erase(kExtraTokens);
    values_.update(tokens);
    for (const auto& [key, token] : tokens.items()) roles_.push_back(key);
  }
  for (const auto& [key, value] : values_.items()) {
    if (key.ends_with("_token") && (value.is_string() || value.is_object())) roles_.push_back(key);
  }
}

void FolderSettings::read_older_files(const Path& folder) {
  for (const auto& [key, value] : token_map_.items()) {
    Json& merged = values_[key];
    if (key == kExtraTokens && merged.is_array() && value.is_array()) {
      merged.insert(merged.end(), value.begin(), value.end());
    } else {
      merged = value;
    }
  }
  std::vector<AddedToken> special;
  reading(file_, [&] { special = special_tokens(); });
  const Path file = folder / "added_tokens.json";
  const Json ids = read_settings(file, kMaxTokenizerSettingsBytes);
  reading(file, [&] {
    for (const auto& [text, id] : ids.items()) {
      const bool is_special = std::ranges::count(special, text, &AddedToken::content) > 0;
      listed_[checked_id(id, text)] = {
          .content = text, .normalized = !is_special, .special = is_special};
    }
  });
}

std::string FolderSettings::declared_class() const {
  const std::string name = text_field(values_, "tokenizer_class");
  return name.empty() ? text_field(model_config_, "tokenizer_class") : name;
}

std::string FolderSettings::model_type() const { return text_field(model_config_, "model_type"); }

std::string FolderSettings::role(const char* key) const { return role_in(values_, key); }

std::string FolderSettings::mapped_role(const char* key) const { return role_in(token_map_, key); }

std::vector<AddedToken> FolderSettings::special_tokens() const {
  std::vector<AddedToken> tokens;
  for (const std::string& key : roles_) {
    if (const Json* entry = field(values_, key.c_str())) {
      tokens.emplace_back(special_token(*entry)).special = true;
    }
  }
  const Json* list =
      field(values_, values_.contains(kExtraTokens) ? kExtraTokens : kAdditionalTokens);
  if (list != nullptr) {
    for (const Json& entry : *list) tokens.push_back(special_token(entry));
  }
  return tokens;
}

void FolderSettings::set_default(const std::string& key, const std::string& text) {
  if (values_.contains(key)) return;
  values_[key] = text;
  roles_.push_back(key);
}

void FolderSettings::merge_added_tokens(const Json& tokens) {
  if (values_.contains(kListedTokens)) return;
  for (const Json& token : tokens) {
    const int32_t id = checked_id(token.at("id"), text_field(token, "content"));
    listed_[id] = read_added_token(token, id);
  }
}

void FolderSettings::merge_special_pieces(const PieceModel& model, bool with_user_defined) {
  Json& list = values_[kAdditionalTokens] = Json::array();
  for (const PieceModel::Piece& piece : model.pieces) {
    const bool is_control = piece.type == PieceModel::Type::control;
    if (is_control || (with_user_defined && piece.type == PieceModel::Type::user_defined)) {
      list.push_back({{"content", piece.text}, {"special", is_control}, {"normalized", false}});
    }
  }
}

}  // namespace bevatron
