#include "data/tokenizers/bpe_files.h"

#include <algorithm>
#include <array>

#include "data/tokenizers/json_reading.h"
#include "data/tokenizers/spelling.h"

namespace bevatron {
namespace {

using Kind = TextStep::Kind;
using json_reading::checked_id;
using json_reading::field;
using json_reading::field_or;
using json_reading::reading;
using json_reading::text_field;

[[noreturn]] void refuse(std::string_view what, std::string_view value) {
  fail("{} {} is not supported; byte-level and SentencePiece-style BPE are", what, excerpt(value));
}

void read_ids(const Json& tokens, BpeVocabulary& vocabulary) {
  if (!tokens.is_object()) fail("the vocabulary is not an object of tokens and their ids");
  vocabulary.ids.reserve(tokens.size());
  for (const auto& [token, id] : tokens.get_ref<const Json::object_t&>()) {
    vocabulary.ids.emplace(token, checked_id(id, token));
  }
}

std::pair<std::string, std::string> parse_merge(std::string_view text, std::string_view unit,
                                                size_t number) {
  const size_t gap = text.find(' ');
  if (gap == text.npos || text.find(' ', gap + 1) != text.npos) {
    fail("{} {} is {}, not two tokens with a space between", unit, number, excerpt(text));
  }
  return {std::string(text.substr(0, gap)), std::string(text.substr(gap + 1))};
}

void read_merge_lines(std::string_view text, BpeVocabulary& vocabulary) {
  for (size_t number = 1; !text.empty(); ++number) {
    std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    line = line.substr(0, line.find_last_not_of(" \t") + 1);
    if (line.empty() || (vocabulary.merges.empty() && line.starts_with("#version"))) continue;
    vocabulary.merges.push_back(parse_merge(line, "line", number));
  }
}

/// Each token beyond the 256 bytes comes from a merge, apart from <special> ones and a few others.
void check_merge_count(const BpeVocabulary& vocabulary) {
  constexpr int64_t kUnmergedTokens = 256 + 128;
  const int64_t ordinary = std::ranges::count_if(vocabulary.ids, [](const auto& entry) {
    return !entry.first.starts_with('<') && !entry.first.starts_with('[');
  });
  if (ordinary <= std::ssize(vocabulary.merges) + kUnmergedTokens) return;
  fail("{} merges are too few for a vocabulary of {}; is the file cut short, or another's?",
       vocabulary.merges.size(), vocabulary.ids.size());
}

void read_model(const Json& model, BpeVocabulary& vocabulary) {
  check_model_type(model);
  if (field_or(model, "dropout", 0.0) != 0) refuse("BPE dropout", model["dropout"].dump());
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (const auto text = text_field(model, affix); !text.empty()) refuse(affix, text);
  }
  read_ids(model.at("vocab"), vocabulary);
  for (const Json& merge : model.at("merges")) {
    if (merge.is_string()) {
      vocabulary.merges.push_back(
          parse_merge(merge.get<std::string>(), "merge", vocabulary.merges.size() + 1));
    } else {
      vocabulary.merges.emplace_back(merge.at(0), merge.at(1));
    }
  }
  vocabulary.byte_fallback = field_or(model, "byte_fallback", false);
  vocabulary.ignore_merges = field_or(model, "ignore_merges", false);
  vocabulary.fuses_unknown = field_or(model, "fuse_unk", false);
  vocabulary.drops_unknown = field(model, "unk_token") == nullptr;
  const auto unknown = vocabulary.ids.find(text_field(model, "unk_token"));
  if (unknown != vocabulary.ids.end()) vocabulary.unknown = unknown->second;
}

void read_normalizer(const Json& step, std::vector<TextStep>& steps) {
  const std::string type = text_field(step, "type");
  if (type == "Sequence") {
    for (const Json& inner : step.at("normalizers")) read_normalizer(inner, steps);
  } else if (type == "NFC" || type == "NFKC") {
    steps.push_back({type == "NFC" ? Kind::nfc : Kind::nfkc});
  } else if (type == "Prepend") {
    steps.push_back({Kind::prepend, step.at("prepend")});
  } else if (type == "Replace") {
    const std::string from = text_field(step.at("pattern"), "String");
    if (from.empty()) refuse("the normalizer Replace with the pattern", step["pattern"].dump());
    steps.push_back({Kind::replace, from, step.at("content")});
  } else {
    refuse("the normalizer", type);
  }
}

void read_metaspace(const Json& step, std::vector<TextStep>& steps) {
  const std::string mark = step.at("replacement");
  if (mark != kSpaceMark) refuse("the Metaspace replacement", mark);
  steps.push_back({Kind::replace, " ", mark});
  const std::string scheme = field_or(step, "add_prefix_space", true)
                                 ? text_field(step, "prepend_scheme", "always")
                                 : "never";
  if (scheme == "always" || scheme == "first") {
    steps.push_back({scheme == "always" ? Kind::ensure_prefix : Kind::ensure_at_start, mark});
  } else if (scheme != "never") {
    refuse("the Metaspace prepend_scheme", scheme);
  }
  if (field_or(step, "split", true)) steps.push_back({Kind::split, mark + "[^" + mark + "]*"});
}

TextStep read_split(const Json& step) {
  constexpr std::array<std::string_view, 5> kBehaviors{"Isolated", "Removed", "MergedWithPrevious",
                                                       "MergedWithNext", "Contiguous"};
  const std::string behavior = text_field(step, "behavior");
  const auto* known = std::ranges::find(kBehaviors, behavior);
  if (known == kBehaviors.end()) refuse("the pre-tokenizer Split with the behavior", behavior);
  Cut cut{static_cast<Cut::Matches>(known - kBehaviors.begin())};
  cut.invert = cut.matches != Cut::Matches::isolated && field_or(step, "invert", false);
  const Json& pattern = step.at("pattern");
  const Json* expression = field(pattern, "Regex");
  const std::string literal = replace_all(text_field(pattern, "String"), "\\E", R"(\E\\E\Q)");
  return {Kind::split, expression != nullptr ? expression->get<std::string>() : "\\Q" + literal, "",
          cut};
}

void read_pre_tokenizer(const Json& step, BpeDescription& description) {
  const std::string type = text_field(step, "type");
  if (description.vocabulary.byte_level) refuse("after ByteLevel, the pre-tokenizer", type);
  std::vector<TextStep>& steps = description.pre_tokenizer;
  if (type == "Sequence") {
    for (const Json& inner : step.at("pretokenizers")) read_pre_tokenizer(inner, description);
  } else if (type == "ByteLevel") {
    if (field_or(step, "add_prefix_space", true)) steps.push_back({Kind::ensure_prefix, " "});
    if (field_or(step, "use_regex", true)) steps.push_back({Kind::split, kGpt2Pattern});
    description.vocabulary.byte_level = true;
  } else if (type == "Digits") {
    steps.push_back({Kind::split, field_or(step, "individual_digits", false) ? "\\pN" : "\\pN+"});
  } else if (type == "Split") {
    steps.push_back(read_split(step));
  } else if (type == "Metaspace") {
    read_metaspace(step, steps);
  } else {
    refuse("the pre-tokenizer", type);
  }
}

void add_token(const Json& token, const Json& id, std::vector<AddedToken>& tokens) {
  tokens.push_back(read_added_token(token, checked_id(id, text_field(token, "content"))));
}

/// The id that a post-processor puts before a text.
std::optional<int32_t> leading_id(const Json& processor) {
  const std::string type = text_field(processor, "type");
  if (type == "Sequence") {
    for (const Json& inner : processor.at("processors")) {
      if (const auto id = leading_id(inner)) return id;
    }
  } else if (type == "TemplateProcessing") {
    if (const Json* token = field(processor.at("single").at(0), "SpecialToken")) {
      const std::string name = token->at("id");
      return checked_id(processor.at("special_tokens").at(name).at("ids").at(0), name);
    }
  } else if (const Json* token = field(processor, "cls")) {  // RoBERTa's and BERT's.
    return checked_id(token->at(1), "cls");
  }
  return std::nullopt;
}

/// Older versions of transformers list tokens that were added later only in their own settings.
void read_later_tokens(const Json& settings, std::vector<AddedToken>& tokens) {
  const Json* listed = field(settings, "added_tokens_decoder");
  if (listed == nullptr) return;
  for (const auto& [id, token] : listed->get_ref<const Json::object_t&>()) {
    const std::string content = token.at("content");
    if (std::ranges::count(tokens, content, &AddedToken::content) > 0) continue;
    add_token(token, Json::parse(id), tokens);
  }
}

/// The token that `settings` give the role "eos" or "bos", by its text or by its id.
std::optional<int32_t> special_id(const Json& settings, const std::string& role,
                                  const BpeDescription& description) {
  const auto& added = description.added_tokens;
  const auto& ids = description.vocabulary.ids;
  if (const Json* token = field(settings, (role + "_token").c_str())) {
    const std::string text = token->is_object() ? token->at("content") : *token;
    const auto found = std::ranges::find(added, text, &AddedToken::content);
    if (found != added.end()) return found->id;
    if (ids.contains(text)) return ids.at(text);
    fail("its {}_token {} is not in {}", role, excerpt(text), description.origin);
  }
  const Json* given = field(settings, (role + "_token_id").c_str());
  if (given == nullptr) return std::nullopt;
  const int32_t id = checked_id(given->is_array() ? given->at(0) : *given, role + "_token_id");
  if (std::ranges::count(added, id, &AddedToken::id) == 0 &&
      std::ranges::none_of(ids, [&](const auto& entry) { return entry.second == id; })) {
    fail("its {}_token_id {} is not in {}", role, id, description.origin);
  }
  return id;
}

/// The first of `files` to name a special token decides it.
void read_special_tokens(std::span<const Path> files, BpeDescription& description) {
  std::optional<int32_t> eos;
  std::optional<int32_t> bos;
  std::optional<bool> adds_bos;
  for (const Path& file : files) {
    if (!std::filesystem::exists(file)) continue;
    const Json settings = read_json_file(file, kMaxTokenizerSettingsBytes);
    reading(file, [&] {
      read_later_tokens(settings, description.added_tokens);
      if (const Json* flag = field(settings, "add_bos_token")) adds_bos = flag->get<bool>();
      if (!eos) eos = special_id(settings, "eos", description);
      if (!bos && adds_bos == true) bos = special_id(settings, "bos", description);
    });
  }
  if (!eos) {
    fail(R"(nothing says which token of {} ends a document; put {{"eos_token": "..."}} in {})",
         description.origin, files[0].string());
  }
  description.eod = *eos;
  if (adds_bos == false || bos) description.bos = bos;
}

}  // namespace

AddedToken read_added_token(const Json& token, int32_t id) {
  const std::string content = token.at("content");
  if (field_or(token, "single_word", false)) refuse("single_word on the added token", content);
  const bool special = field_or(token, "special", false);
  return {.content = content,
          .id = id,
          .normalized = field_or(token, "normalized", !special),
          .strips_left = field_or(token, "lstrip", false),
          .strips_right = field_or(token, "rstrip", false),
          .special = special};
}

void check_model_type(const Json& model) {
  if (const auto type = text_field(model, "type", "BPE"); type != "BPE") refuse("the model", type);
  if (field(model, "merges") == nullptr) refuse("a model without", "merges");
}

BpeDescription describe_tokenizer_json(const Json& root) {
  BpeDescription description;
  read_model(root.at("model"), description.vocabulary);
  if (const Json* step = field(root, "normalizer")) read_normalizer(*step, description.normalizer);
  if (const Json* step = field(root, "pre_tokenizer")) read_pre_tokenizer(*step, description);
  if (const Json* step = field(root, "post_processor")) description.bos = leading_id(*step);
  for (const Json& token : field_or(root, "added_tokens", Json::array())) {
    add_token(token, token.at("id"), description.added_tokens);
  }
  return description;
}

BpeVocabulary read_vocabulary_files(const Path& vocab_file, const Path& merge_file) {
  BpeVocabulary vocabulary{.byte_level = true};
  const Json tokens = read_json_file(vocab_file, kMaxTokenizerFileBytes);
  reading(vocab_file, [&] { read_ids(tokens, vocabulary); });
  const std::string merges = read_text_file(merge_file, kMaxTokenizerFileBytes);
  reading(merge_file, [&] {
    read_merge_lines(merges, vocabulary);
    check_merge_count(vocabulary);
  });
  return vocabulary;
}

BpeDescription read_gpt2_files(const Path& vocab_file, const Path& merge_file) {
  BpeDescription description{
      .origin = fmt::format("{} and {}", vocab_file.string(), merge_file.string()),
      .pre_tokenizer = {{Kind::split, kGpt2Pattern}},
      .vocabulary = read_vocabulary_files(vocab_file, merge_file)};
  const auto end = description.vocabulary.ids.find("<|endoftext|>");
  if (end == description.vocabulary.ids.end()) {
    fail("{}: no <|endoftext|> to end documents with", vocab_file.string());
  }
  description.eod = end->second;
  return description;
}

BpeDescription read_hugging_face_files(const Path& folder) {
  const Path file = folder / "tokenizer.json";
  const Json root = read_json_file(file, kMaxTokenizerFileBytes);
  BpeDescription description;
  reading(file, [&] { description = describe_tokenizer_json(root); });
  description.origin = file.string();
  const std::array settings{folder / "tokenizer_config.json", folder / "special_tokens_map.json",
                            folder / "config.json"};
  read_special_tokens(settings, description);
  if (description.bos) description.framing.before_prompt = {*description.bos};
  return description;
}

}  // namespace bevatron
