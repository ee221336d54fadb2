#include "data/tokenizers/auto_tokenizer.h"

#include <algorithm>
#include <unordered_map>

#include "data/declared_ids.h"
#include "data/tokenizers/bpe_files.h"
#include "data/tokenizers/bpe_tokenizer.h"
#include "data/tokenizers/documents.h"
#include "data/tokenizers/folder_settings.h"
#include "data/tokenizers/json_reading.h"

namespace bevatron {
namespace {

using json_reading::checked_id;
using json_reading::field_or;
using json_reading::reading;
using json_reading::text_field;
using std::filesystem::exists;

/// A vocabulary with tokens added as Hugging Face adds them: a new one gets the next id, whichever
/// its file gave it.
class GrowingVocabulary {
 public:
  /// `ids` is an object of tokens and their ids, and must outlive this.
  explicit GrowingVocabulary(const Json& ids)
      : ids_(ids), next_(static_cast<int32_t>(ids.size())) {}

  /// A token that is there keeps its id, and takes the new options.
  void add(AddedToken token) {
    if (token.content.empty()) return;
    token.id = id_of(token.content).value_or(next_);
    next_ = std::max(next_, token.id + 1);
    const size_t place = places_.emplace(token.content, added_.size()).first->second;
    added_.resize(places_.size());
    added_[place] = std::move(token);
  }

  void add_from(const FolderSettings& settings, TokenizerClass type) {
    for (const auto& [id, token] : settings.listed_tokens()) add(token);
    for (const AddedToken& token : settings.special_tokens()) {
      if (type == TokenizerClass::qwen2) {
        add({.content = token.content, .special = true});
      } else if (!places_.contains(token.content)) {
        add(token);
      } else if (token.special) {
        added_[places_.at(token.content)].special = true;
      }
    }
    if (!field_or(settings.values(), "split_special_tokens", false)) return;
    for (AddedToken& token : added_) token.is_sought = !token.special;
  }

  std::optional<int32_t> id_of(const std::string& text) const {
    if (const AddedToken* token = find(text)) return token->id;
    const auto found = ids_.find(text);
    return found == ids_.end() ? std::nullopt : std::optional(checked_id(*found, text));
  }

  const AddedToken* find(const std::string& text) const {
    const auto place = places_.find(text);
    return place == places_.end() ? nullptr : &added_[place->second];
  }

  const std::vector<AddedToken>& added() const { return added_; }
  int32_t size() const { return next_; }

 private:
  const Json& ids_;
  int32_t next_;
  std::vector<AddedToken> added_;
  std::unordered_map<std::string, size_t> places_;
};

class FolderReader {
 public:
  explicit FolderReader(const Path& folder) : folder_(folder), settings_(folder) {}

  AutoTokenizer read(std::string* as_json) {
    if (has_json_) {
      read_json();
    } else if (exists(folder_ / "vocab.json") && reads_bytes(class_for_files(true))) {
      read_two_files();
    } else if (exists(folder_ / "tokenizer.model") && !reads_bytes(class_for_files(false))) {
      origin_ = folder_ / "tokenizer.model";
      PieceModel model = read_piece_model(origin_);
      result_.type = class_for_files(false);
      if (result_.type == TokenizerClass::generic) return with_sentencepiece(std::move(model));
      settings_.merge_special_pieces(model, true);
      document_ = document_of_pieces(model, MergeOrder::by_id);
    } else {
      fail(
          "{} has no tokenizer.json, and no tokenizer.model or vocab.json that its tokenizer_class "
          "{} reads; add the missing file",
          folder_.string(), excerpt(settings_.declared_class()));
    }
    result_.description = with_bpe();
    if (as_json != nullptr) *as_json = document_.dump() + '\n';
    return std::move(result_);
  }

 private:
  TokenizerClass chosen_class(bool byte_level) const {
    TokenizerClass type{};
    reading(settings_.file(), [&] {
      type = choose_class(settings_.declared_class(), settings_.model_type(), byte_level);
    });
    return type;
  }

  /// Where the class that goes with the model cannot read the files, transformers has no
  /// tokenizer at all. The declared class serves then, or else the usual one for such files.
  TokenizerClass class_for_files(bool are_bytes) const {
    const TokenizerClass type = chosen_class(false);
    if (reads_bytes(type) == are_bytes || (are_bytes && exists(folder_ / "tokenizer.model"))) {
      return type;
    }
    return class_named(settings_.declared_class())
        .value_or(are_bytes ? TokenizerClass::gpt2 : TokenizerClass::generic);
  }

  void read_json() {
    origin_ = folder_ / "tokenizer.json";
    const std::string text = read_text_file(origin_, kMaxTokenizerFileBytes);
    document_ = parse_json(text, origin_.string());
    result_.type = chosen_class(mentions_byte_level(text));
    reading(origin_, [&] {
      check_model_type(document_.at("model"));
      settings_.merge_added_tokens(field_or(document_, "added_tokens", Json::array()));
    });
  }

  void read_two_files() {
    result_.type = class_for_files(true);
    origin_ = folder_ / "vocab.json";
    const BpeVocabulary files = read_vocabulary_files(origin_, folder_ / "merges.txt");
    Json& model = document_["model"] = {{"vocab", files.ids}, {"merges", Json::array()}};
    for (const auto& [left, right] : files.merges) {
      model["merges"].push_back(Json::array({left, right}));
    }
  }

  BpeDescription with_bpe() {
    const TokenizerClass type = result_.type;
    for (const auto& [key, text] : default_tokens(type)) settings_.set_default(key, text);
    if (type != TokenizerClass::generic) {
      reading(settings_.file(), [&] { apply_class_rules(type, settings_.values(), document_); });
    }
    BpeDescription description;
    reading(origin_, [&] {
      patch_mistral_pattern();
      description = describe_tokenizer_json(document_);
    });
    description.origin = origin_.string();
    if (type == TokenizerClass::code_llama) description.fill_token = settings_.role("fill_token");
    GrowingVocabulary vocabulary(document_["model"]["vocab"]);
    for (const AddedToken& token : description.added_tokens) vocabulary.add(token);
    reading(settings_.file(), [&] { finish(vocabulary, description); });
    document_["added_tokens"] = added_tokens_json(description.added_tokens);
    return description;
  }

  AutoTokenizer with_sentencepiece(PieceModel model) {
    using Space = SentencePieceDescription::Space;
    for (const auto& [key, id] :
         {std::pair("bos_token", model.bos), std::pair("eos_token", model.eos),
          std::pair("unk_token", model.unknown)}) {
      if (id >= 0) settings_.set_default(key, model.pieces[id].text);
    }
    settings_.merge_special_pieces(model, false);
    SentencePieceDescription description{.model = std::move(model)};
    reading(settings_.file(), [&] {
      const Json& values = settings_.values();
      if (!field_or(values, "legacy", !values.contains("legacy"))) {
        description.space = Space::only_at_start;
      }
      const Json ids = renamed_pieces(description.model);
      GrowingVocabulary vocabulary(ids);
      finish(vocabulary, description);
    });
    result_.description = std::move(description);
    return std::move(result_);
  }

  /// The generic class lets a listed token take the place of the piece that has its id.
  Json renamed_pieces(const PieceModel& model) const {
    Json ids = Json::object();
    for (size_t id = 0; id < model.pieces.size(); ++id) ids[model.pieces[id].text] = id;
    for (const auto& [id, token] : settings_.listed_tokens()) {
      if (!model.is_bpe || id >= std::ssize(model.pieces) || ids.contains(token.content)) continue;
      const PieceModel::Piece& piece = model.pieces[id];
      if (piece.type != PieceModel::Type::control && piece.type != PieceModel::Type::unused) {
        fail(
            "the added token {} has the id of the piece {}, which is not supported; add the "
            "tokenizer.json that transformers saves for this folder",
            excerpt(token.content), excerpt(piece.text));
      }
      ids.erase(piece.text);
      ids[token.content] = id;
    }
    return ids;
  }

  /// Some of Mistral's files were published with a wrong pattern, and a setting replaces it.
  void patch_mistral_pattern() {
    constexpr const char* kWords =
        R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
        R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)"
        R"(|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
    const std::string family = settings_.model_type();
    if (!field_or(settings_.values(), "fix_mistral_regex", false) ||
        document_.at("model").at("vocab").size() <= 100'000 ||
        (family.find("istral") == family.npos && family != "pixtral" && family != "voxtral") ||
        text_field(settings_.model_config(), "transformers_version") >= "5") {
      return;
    }
    document_.at("pre_tokenizer").at("pretokenizers").at(0) = {{"type", "Split"},
                                                               {"pattern", {{"Regex", kWords}}},
                                                               {"behavior", "Isolated"},
                                                               {"invert", false}};
    result_.is_patched = true;
  }

  /// Beside a tokenizer.json, add_bos_token and add_eos_token count for nothing.
  void choose_post_processor(const GrowingVocabulary& vocabulary) {
    const TokenizerClass type = result_.type;
    const auto token = [&](const char* role, const char* flag, bool fallback) {
      const bool adds = has_json_ ? fallback : field_or(settings_.values(), flag, fallback);
      return adds ? vocabulary.find(settings_.role(role)) : nullptr;
    };
    if (type == TokenizerClass::roberta) {
      document_["post_processor"] = framing_json(vocabulary.find(settings_.role("cls_token")),
                                                 vocabulary.find(settings_.role("sep_token")));
    } else if (!has_json_ || type == TokenizerClass::code_llama ||
               type == TokenizerClass::gpt_neox) {
      document_["post_processor"] =
          framing_json(token("bos_token", "add_bos_token", type == TokenizerClass::code_llama),
                       token("eos_token", "add_eos_token", false));
    }
  }

  /// Megatron needs an eos_token. Where there is none, the other files may still name the end.
  int32_t end_of_document(const GrowingVocabulary& vocabulary) const {
    for (const std::string& text :
         {settings_.role("eos_token"), settings_.mapped_role("eos_token")}) {
      if (const auto id = vocabulary.id_of(text); id && !text.empty()) return *id;
    }
    for (const int32_t id : read_declared_ids(folder_).all_stops()) {
      if (id < vocabulary.size()) return id;
    }
    fail(R"(nothing says which token of {} ends a document; put {{"eos_token": "..."}} here)",
         origin_.string());
  }

  template <class Description>
  void finish(GrowingVocabulary& vocabulary, Description& description) {
    vocabulary.add_from(settings_, result_.type);
    description.added_tokens = vocabulary.added();
    description.eod = end_of_document(vocabulary);
    choose_post_processor(vocabulary);
    description.framing = read_framing(document_["post_processor"]);
    // Templates write the start token of a SentencePiece model even where a plain text gets none.
    const bool starts =
        field_or(settings_.values(), "add_bos_token", exists(folder_ / "tokenizer.model"));
    const AddedToken* start = starts ? vocabulary.find(settings_.role("bos_token")) : nullptr;
    description.bos = start != nullptr ? std::optional(start->id) : std::nullopt;
    if (!description.framing.before.empty()) description.bos = description.framing.before.front();
    for (const char* key : {"bos_token", "eos_token", "unk_token", "pad_token"}) {
      if (std::string text = settings_.role(key); !text.empty()) {
        result_.roles.emplace_back(key, std::move(text));
      }
    }
  }

  Path folder_;
  FolderSettings settings_;
  bool has_json_ = exists(folder_ / "tokenizer.json");
  Path origin_;    ///< The file of the vocabulary.
  Json document_;  ///< A tokenizer.json.
  AutoTokenizer result_;
};

}  // namespace

std::unique_ptr<Tokenizer> AutoTokenizer::make() const {
  if (const auto* bpe = std::get_if<BpeDescription>(&description)) return make_bpe_tokenizer(*bpe);
  return make_sentencepiece_tokenizer(std::get<SentencePieceDescription>(description));
}

AutoTokenizer read_auto_tokenizer(const Path& folder, std::string* as_json) {
  if (!holds_vocabulary(folder)) {
    fail(
        "there is no tokenizer.json, tokenizer.model, or vocab.json with merges.txt in {}; "
        "--tokenizer-model takes a folder that holds them (for a SentencePiece model's own "
        "file, use --tokenizer-type GPTSentencePieceTokenizer)",
        folder.string());
  }
  return FolderReader(folder).read(as_json);
}

AutoTokenizer read_folder_tokenizer(const TokenizerSpec& spec) {
  if (spec.kind == TokenizerKind::transformers) return read_auto_tokenizer(spec.model);
  return {.description = read_hugging_face_files(spec.model)};
}

std::map<std::string, std::string> read_special_tokens(const Path& folder) {
  FolderSettings settings(folder);
  std::map<std::string, std::string> tokens;
  reading(settings.file(), [&] {
    const TokenizerClass type =
        choose_class(settings.declared_class(), settings.model_type(), false);
    for (const auto& [key, text] : default_tokens(type)) settings.set_default(key, text);
    for (const std::string& key : settings.roles()) {
      if (std::string text = settings.role(key.c_str()); !text.empty())
        tokens[key] = std::move(text);
    }
  });
  return tokens;
}

bool holds_vocabulary(const Path& folder) {
  const auto has = [&](const char* name) {
    std::error_code ignored;
    return exists(folder / name, ignored);
  };
  return has("tokenizer.json") || has("tokenizer.model") ||
         (has("vocab.json") && has("merges.txt"));
}

std::vector<Path> auto_tokenizer_files(const Path& folder) {
  std::vector<Path> files;
  for (const char* name :
       {"tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "tokenizer_config.json",
        "special_tokens_map.json", "added_tokens.json", "config.json", "generation_config.json",
        "chat_template.jinja", "chat_template.json"}) {
    files.push_back(folder / name);
  }
  const auto fixed = std::ssize(files);
  if (const Path more = folder / "additional_chat_templates"; is_directory(more)) {
    for (const auto& entry : std::filesystem::directory_iterator(more)) {
      if (entry.path().extension() == ".jinja") files.push_back(entry.path());
    }
    std::ranges::sort(files.begin() + fixed, files.end());
  }
  return files;
}

}  // namespace bevatron
