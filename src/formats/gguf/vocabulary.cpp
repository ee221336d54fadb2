#include "formats/gguf/vocabulary.h"

#include <algorithm>
#include <unordered_set>

#include "base/text.h"
#include "data/chat/conversation_encoder.h"
#include "data/chat/jinja.h"
#include "data/declared_ids.h"
#include "data/tokenizers/auto_tokenizer.h"
#include "data/tokenizers/bpe_files.h"
#include "data/tokenizers/spelling.h"
#include "formats/gguf/word_rules.h"

namespace bevatron::gguf {
namespace {

/// GGUF numbers them as SentencePiece does.
using TokenType = PieceModel::Type;
using Token = PieceModel::Piece;

/// A tokenizer in llama.cpp's terms.
struct Lexicon {
  std::vector<Token> tokens;
  /// For a vocabulary of bytes. Without, neighbours join into the token of the highest score.
  std::optional<std::string_view> word_rules;
  std::vector<std::string> merges;
  bool composes = false;  ///< It normalises to NFC.
  bool adds_space = false;
  bool only_at_start = false;  ///< Of a text, where llama.cpp also adds one after a special token.

  Token& at(int32_t id) {
    tokens.resize(std::max<size_t>(tokens.size(), id + 1), {.type = TokenType::unused});
    return tokens[id];
  }
};

[[noreturn]] void refuse_tokenizer(std::string_view fault) {
  fail<UsageError>(
      "--to gguf: llama.cpp would give other ids than this tokenizer, which {}; to export the "
      "weights alone, add --tokenizer-type NullTokenizer with --vocab-size",
      fault);
}

void add_tokens(std::span<const AddedToken> added, Lexicon& lexicon) {
  for (const AddedToken& token : added) {
    Token& entry = lexicon.at(token.id);
    // Gemma's runs of space marks are in no text, and come from merging.
    const bool is_merged = entry.type == TokenType::normal && !lexicon.word_rules &&
                           token.content.starts_with(kSpaceMark) && !token.special;
    if (is_merged || entry.type == TokenType::unknown || entry.type == TokenType::byte) continue;
    entry.text = token.content;
    entry.type = token.special ? TokenType::control : TokenType::user_defined;
  }
}

void read_piece_steps(std::span<const TextStep> steps, Lexicon& lexicon) {
  using enum TextStep::Kind;
  for (const TextStep& step : steps) {
    const bool marks_spaces =
        step.kind == replace && step.text == " " && step.replacement == kSpaceMark;
    const bool finds_no_space = step.kind == split && step.text == "\\Q ";
    if (marks_spaces || finds_no_space) continue;
    if (step.text != kSpaceMark || step.kind == split || step.kind == replace)
      refuse_tokenizer("changes or cuts its text in a way of its own");
    lexicon.adds_space = true;
    lexicon.only_at_start = step.kind == ensure_at_start;
  }
}

float score_without_merge(const BpeVocabulary& vocabulary) {
  return -static_cast<float>(vocabulary.merges.size() + 1);
}

/// llama.cpp joins any neighbours that spell a token. With real spaces, it prints but is not found.
void hide_unmerged_tokens(const BpeVocabulary& vocabulary, Lexicon& lexicon) {
  for (Token& token : lexicon.tokens) {
    if (token.type == TokenType::normal && token.score == score_without_merge(vocabulary) &&
        token.text != kSpaceMark) {
      token.text = replace_all(token.text, kSpaceMark, " ");
    }
  }
}

void score_by_merges(const BpeVocabulary& vocabulary, Lexicon& lexicon) {
  auto rank = static_cast<float>(vocabulary.merges.size());
  for (Token& token : lexicon.tokens) token.score = score_without_merge(vocabulary);
  for (auto merge = vocabulary.merges.rbegin(); merge != vocabulary.merges.rend(); ++merge) {
    const auto joined = vocabulary.ids.find(merge->first + merge->second);
    if (joined != vocabulary.ids.end()) lexicon.at(joined->second).score = -rank;
    rank -= 1;
  }
}

Lexicon lexicon_of(const BpeDescription& description) {
  const BpeVocabulary& vocabulary = description.vocabulary;
  Lexicon lexicon;
  for (const auto& [text, id] : vocabulary.ids) lexicon.at(id) = {.text = text};
  if (vocabulary.byte_level) {
    lexicon.composes = description.normalizer == std::vector<TextStep>{{TextStep::Kind::nfc}};
    if (!lexicon.composes && !description.normalizer.empty())
      refuse_tokenizer("normalises its text");
    lexicon.word_rules = name_of_word_rules(description.pre_tokenizer, vocabulary.ignore_merges);
    if (!lexicon.word_rules) refuse_tokenizer("cuts its text into words by rules of its own");
    for (const auto& [left, right] : vocabulary.merges)
      lexicon.merges.push_back(fmt::format("{} {}", left, right));
  } else {
    if (!vocabulary.byte_fallback) refuse_tokenizer("has no tokens for bytes");
    read_piece_steps(description.normalizer, lexicon);
    read_piece_steps(description.pre_tokenizer, lexicon);
    score_by_merges(vocabulary, lexicon);
    for (int byte = 0; byte < 256; ++byte) {
      const auto piece = vocabulary.ids.find(byte_piece(static_cast<uint8_t>(byte)));
      if (piece != vocabulary.ids.end()) lexicon.at(piece->second).type = TokenType::byte;
    }
    if (vocabulary.unknown) lexicon.at(*vocabulary.unknown).type = TokenType::unknown;
  }
  add_tokens(description.added_tokens, lexicon);
  if (!vocabulary.byte_level) hide_unmerged_tokens(vocabulary, lexicon);
  return lexicon;
}

Lexicon lexicon_of(const SentencePieceDescription& description) {
  const PieceModel& model = description.model;
  if (!model.is_bpe) refuse_tokenizer("is not BPE");
  if (!model.byte_fallback) refuse_tokenizer("has no tokens for bytes");
  if (model.normalizes || model.squeezes_spaces || !model.marks_word_starts)
    refuse_tokenizer("normalises its text");
  Lexicon lexicon{
      .tokens = model.pieces,
      .adds_space = model.adds_space,
      .only_at_start =
          model.adds_space && description.space == SentencePieceDescription::Space::only_at_start};
  // llama.cpp looks for these before it marks the spaces.
  for (Token& token : lexicon.tokens) {
    if (token.type == TokenType::user_defined)
      token.text = replace_all(token.text, kSpaceMark, " ");
  }
  add_tokens(description.added_tokens, lexicon);
  return lexicon;
}

Lexicon lexicon_of(const TokenizerSpec& spec) {
  if (is_sentencepiece(spec.kind)) return lexicon_of(read_sentencepiece(spec.model, spec.kind));
  if (spec.kind == TokenizerKind::gpt2_bpe)
    return lexicon_of(read_gpt2_files(spec.vocab_file, spec.merge_file));
  if (is_folder(spec.kind)) {
    return std::visit([](const auto& description) { return lexicon_of(description); },
                      read_folder_tokenizer(spec).description);
  }
  Lexicon bytes{.word_rules = "gpt-2"};
  for (int byte = 0; byte < 256; ++byte)
    bytes.tokens.push_back({.text = byte_level_spelling(static_cast<uint8_t>(byte))});
  bytes.tokens.push_back({.text = "<|endoftext|>", .type = TokenType::control});
  return bytes;
}

/// llama.cpp wants a text of its own for each row of the embedding.
void describe_tokens(const Lexicon& lexicon, Metadata& metadata) {
  std::vector<std::string> texts;
  std::vector<int32_t> types;
  std::vector<float> scores;
  std::unordered_set<std::string_view> taken;
  for (const Token& token : lexicon.tokens) {
    const bool has_text = !token.text.empty() && taken.insert(token.text).second;
    texts.push_back(has_text ? token.text : fmt::format("[PAD{}]", texts.size()));
    types.push_back(static_cast<int32_t>(has_text ? token.type : TokenType::unused));
    scores.push_back(token.score);
  }
  metadata.text("tokenizer.ggml.model", lexicon.word_rules ? "gpt2" : "llama");
  metadata.text("tokenizer.ggml.pre", lexicon.word_rules.value_or("default"));
  metadata.texts("tokenizer.ggml.tokens", texts);
  metadata.integers("tokenizer.ggml.token_type", types);
  if (lexicon.word_rules) {
    metadata.texts("tokenizer.ggml.merges", lexicon.merges);
  } else {
    metadata.reals("tokenizer.ggml.scores", scores);
  }
  metadata.flag("tokenizer.ggml.add_space_prefix", lexicon.adds_space);
  metadata.flag("tokenizer.ggml.clean_spaces", false);
  if (lexicon.composes) metadata.flag("tokenizer.ggml.normalizer.nfc", true);
}

/// The end of a document first, and that of a turn next.
std::vector<int32_t> stop_ids(const DeclaredIds& ids, const Tokenizer& tokenizer,
                              const std::optional<ChatTemplate>& format) {
  std::vector<int32_t> stops{tokenizer.eod()};
  std::vector<int32_t> others = ids.all_stops();
  if (format) others.insert(others.begin(), ConversationEncoder(*format, tokenizer).end_of_turn());
  for (const int32_t id : others) {
    if (id >= 0 && std::ranges::count(stops, id) == 0) stops.push_back(id);
  }
  return stops;
}

void describe_template(const ChatTemplate& format, std::string_view bos, std::string_view eos,
                       Metadata& metadata) {
  metadata.text("tokenizer.chat_template",
                format.jinja ? *format.jinja : to_jinja(format, bos, eos));
  if (!format.tool_jinja) return;
  metadata.texts("tokenizer.chat_templates", std::vector<std::string>{"tool_use"});
  metadata.text("tokenizer.chat_template.tool_use", *format.tool_jinja);
}

}  // namespace

void describe_tokenizer(const CheckpointInfo& info, Metadata& metadata, const Log& log) {
  if (!info.tokenizer || info.tokenizer->kind == TokenizerKind::null) {
    if (info.tokenizer) {
      log.warn(
          "NullTokenizer has no texts, so llama.cpp will take only token ids; name the model's "
          "tokenizer with --tokenizer-type and its files");
    }
    metadata.text("tokenizer.ggml.model", "none");
    return;
  }
  const TokenizerSpec& spec = *info.tokenizer;
  const std::unique_ptr<Tokenizer> tokenizer = make_tokenizer(spec);
  const DeclaredIds ids = declared_ids_with(info.declared_ids, spec, spec, *tokenizer);
  const std::vector<int32_t> start = tokenizer->framing().before_prompt;
  if (start.size() > 1) refuse_tokenizer("begins a text with several tokens");
  const std::optional<int32_t> bos = start.empty() ? tokenizer->bos() : start.front();
  const std::vector<int32_t> stops = stop_ids(ids, *tokenizer, info.chat_template);

  Lexicon lexicon = lexicon_of(spec);
  if (Token& end = lexicon.at(stops.front()); end.type == TokenType::normal)
    end.type = TokenType::control;
  if (const auto format = info.chat_template ? info.chat_template : find_jinja_template(spec)) {
    const std::string first = bos ? lexicon.at(*bos).text : "";
    describe_template(*format, first, lexicon.at(stops.front()).text, metadata);
    if (lexicon.only_at_start) {
      log.warn(
          "llama.cpp puts a space after each special token, and this tokenizer does not, so a "
          "conversation gets slightly other ids there");
    }
  }
  lexicon.tokens.resize(info.model.vocab_size, {.type = TokenType::unused});
  describe_tokens(lexicon, metadata);

  const auto name_id = [&](std::string_view role, std::optional<int64_t> id) {
    if (id && *id < info.model.vocab_size)
      metadata.count(fmt::format("tokenizer.ggml.{}_token_id", role), *id);
  };
  // Without one, llama.cpp takes an ordinary token for the start.
  name_id("bos", bos.value_or(ids.bos.value_or(stops.front())));
  name_id("padding", ids.pad);
  name_id("unknown", std::ranges::find(lexicon.tokens, TokenType::unknown, &Token::type) -
                         lexicon.tokens.begin());
  constexpr std::string_view kEnds[] = {"eos", "eot", "eom"};
  for (size_t index = 0; index < std::min(stops.size(), std::size(kEnds)); ++index)
    name_id(kEnds[index], stops[index]);
  metadata.flag("tokenizer.ggml.add_bos_token", !start.empty());
  metadata.flag("tokenizer.ggml.add_eos_token", false);
}

}  // namespace bevatron::gguf
