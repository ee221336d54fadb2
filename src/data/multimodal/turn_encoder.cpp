#include "data/multimodal/turn_encoder.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "data/chat/conversation_encoder.h"
#include "data/tokenizers/spelling.h"

namespace bevatron {
namespace {

constexpr std::string_view kInstruction = "Answer the questions.";

/// A turn is `opening`, the content, `end` and `after_end`, tokenized apart from the others.
struct PromptFormat {
  std::array<std::string, 3> openings;  ///< By Role. With none, system turns are dropped.
  std::string end;
  std::string after_end;
  /// The first tokens of an assistant's turn, which are not trained. Megatron counts them for each
  /// format's own tokenizer, and so an answer that begins with a line break may lose it.
  size_t untrained = 0;
  /// The first token, unless the tokenizer has its own. Empty where there is none.
  std::string start;
  bool answer_ends_document = false;  ///< In place of `end`.
  bool trim = false;
};

/// A format with the markers of a built-in chat template, whose roles all end alike.
PromptFormat from_template(std::string_view name, size_t untrained) {
  const ChatTemplate chat = built_in_template(name).value();
  const auto opening = [](std::string_view pattern) {
    return std::string(split_pattern(pattern).front().text);
  };
  return {.openings = {opening(chat.system), opening(chat.user), chat.generation_prompt},
          .end = chat.end,
          .after_end = chat.after_end,
          .untrained = untrained,
          .start = chat.start,
          .trim = chat.trim};
}

PromptFormat prompt_format(std::string_view name) {
  if (name == "qwen2p0" || name == "qwen2p5" || name == "chatml") return from_template("chatml", 3);
  if (name == "llama3" || name == "llama3p1" || name == "llama3p2") {
    return from_template("llama3", 4);
  }
  if (name == "nvlm-yi-34b") {
    PromptFormat format = from_template("chatml", 4);
    format.start = "<|startoftext|>";
    return format;
  }
  if (name == "mistral") {
    return {.openings = {"", "[INST] ", " "},
            .end = "[/INST]",
            .start = "<s>",
            .answer_ends_document = true};
  }
  fail("the prompt format {} is unknown; name one with --tokenizer-prompt-format", excerpt(name));
}

class FormatEncoder final : public TurnEncoder {
 public:
  FormatEncoder(const PromptFormat& format, const Tokenizer& tokenizer)
      : format_(format), tokenizer_(tokenizer) {
    if (format.start.empty()) return;
    start_ = tokenizer.bos() ? tokenizer.bos() : single_token(format.start);
    if (!start_) {
      fail<UsageError>("this --tokenizer-prompt-format begins with {}, which the tokenizer lacks",
                       format.start);
    }
  }

  MarkedText encode(const Conversation& conversation, bool instructed) const override {
    MarkedText text;
    if (start_) text = {{*start_}, {false}};
    if (instructed && (conversation.empty() || conversation[0].role != Role::system)) {
      add_turn(Role::system, kInstruction, text);
    }
    for (const ChatTurn& turn : conversation) add_turn(turn.role, turn.content, text);
    return text;
  }

  std::vector<int32_t> encode_prompt(const Conversation& conversation) const override {
    std::vector<int32_t> ids = encode(conversation, true).ids;
    // Mistral's opening is the space that its answer's first token holds.
    if (!format_.answer_ends_document) append(opening(Role::assistant), ids);
    return ids;
  }

  int32_t end_of_turn() const override {
    if (format_.answer_ends_document) return tokenizer_.eod();
    return single_token(format_.end).value_or(tokenizer_.eod());
  }

 private:
  const std::string& opening(Role role) const {
    return format_.openings[static_cast<size_t>(role)];
  }

  std::optional<int32_t> single_token(std::string_view text) const {
    std::vector<int32_t> ids;
    tokenizer_.encode(text, ids);
    return ids.size() == 1 ? std::optional(ids[0]) : std::nullopt;
  }

  /// The ids that `text` has after a special token, where some tokenizers put no space before it.
  void append(const std::string& text, std::vector<int32_t>& ids) const {
    if (!start_ || !tokenizer_.finds_in_text(*start_)) return tokenizer_.encode(text, ids);
    const auto first = std::ssize(ids);
    tokenizer_.encode(tokenizer_.decode({&*start_, 1}) + text, ids);
    ids.erase(ids.begin() + first);
  }

  void add_turn(Role role, std::string_view content, MarkedText& text) const {
    std::string written = opening(role);
    if (written.empty()) return;
    written += format_.trim ? trimmed(content) : content;
    const bool ends_document = role == Role::assistant && format_.answer_ends_document;
    if (!ends_document) written.append(format_.end).append(format_.after_end);
    const size_t first = text.ids.size();
    append(written, text.ids);
    if (ends_document) text.ids.push_back(tokenizer_.eod());
    text.trained.resize(std::min(first + format_.untrained, text.ids.size()), false);
    text.trained.resize(text.ids.size(), role == Role::assistant);
  }

  PromptFormat format_;
  const Tokenizer& tokenizer_;
  std::optional<int32_t> start_;
};

/// Plain text is encoded as a model's processor does it: the start token is added afterwards, and
/// so takes no space from the first word.
class TemplateEncoder final : public TurnEncoder {
 public:
  TemplateEncoder(const ChatTemplate& format, const Tokenizer& tokenizer)
      : start_(format == ChatTemplate() ? tokenizer.bos() : std::nullopt),
        encoder_(start_ ? ChatTemplate{.start = ""} : format, tokenizer) {}

  MarkedText encode(const Conversation& conversation, bool /*instructed*/) const override {
    MarkedText text = encoder_.encode(conversation);
    if (start_) {
      text.ids.insert(text.ids.begin(), *start_);
      text.trained.insert(text.trained.begin(), false);
    }
    return text;
  }

  std::vector<int32_t> encode_prompt(const Conversation& conversation) const override {
    std::vector<int32_t> ids = encoder_.encode_prompt(conversation);
    if (start_) ids.insert(ids.begin(), *start_);
    return ids;
  }

  int32_t end_of_turn() const override { return encoder_.end_of_turn(); }

 private:
  std::optional<int32_t> start_;
  ConversationEncoder encoder_;
};

}  // namespace

std::unique_ptr<TurnEncoder> make_turn_encoder(const ImageFormat& format,
                                               const Tokenizer& tokenizer) {
  if (format.prompt_format.empty()) {
    return std::make_unique<TemplateEncoder>(format.chat_template, tokenizer);
  }
  return std::make_unique<FormatEncoder>(prompt_format(format.prompt_format), tokenizer);
}

}  // namespace bevatron
