#include "data/chat/conversation_encoder.h"

#include <algorithm>
#include <functional>

#include "base/error.h"
#include "base/text.h"
#include "data/tokenizers/spelling.h"

namespace bevatron {
namespace {

/// A text that is being written, and whose ids can be asked for at any point.
class Draft {
 public:
  explicit Draft(const Tokenizer& tokenizer) : tokenizer_(tokenizer) {}

  void add(std::string_view pattern, std::string_view content = {}, std::string_view input = {}) {
    for (const PatternPart& part : split_pattern(pattern)) {
      switch (part.kind) {
        case PatternPart::Kind::text: open_text_ += part.text; break;
        case PatternPart::Kind::content: open_text_ += content; break;
        case PatternPart::Kind::input: open_text_ += input; break;
        case PatternPart::Kind::eos: add_token(tokenizer_.eod()); break;
        case PatternPart::Kind::bos:
          if (const auto bos = tokenizer_.bos()) add_token(*bos);
          break;
      }
    }
  }

  std::vector<int32_t> ids() const {
    std::vector<int32_t> all = settled_;
    tokenizer_.encode(open_text_, all);
    return all;
  }

 private:
  /// A tokenizer that finds the token in text gets it as text, because its rules for the space
  /// that follows may depend on it.
  void add_token(int32_t id) {
    if (tokenizer_.finds_in_text(id)) {
      open_text_ += tokenizer_.decode({&id, 1});
      return;
    }
    settled_ = ids();
    settled_.push_back(id);
    open_text_.clear();
  }

  const Tokenizer& tokenizer_;
  std::vector<int32_t> settled_;
  std::string open_text_;
};

/// Writes a conversation turn by turn.
class Transcript {
 public:
  /// Is given the ids up to the start of a trained answer, and those up to its end.
  using OnAnswer = std::function<void(std::span<const int32_t>, std::span<const int32_t>)>;

  Transcript(const ChatTemplate& format, const Tokenizer& tokenizer,
             const Conversation& conversation, OnAnswer on_answer = {})
      : format_(format), draft_(tokenizer), on_answer_(std::move(on_answer)) {
    draft_.add(format.start);
    if (format.default_system && (conversation.empty() || conversation[0].role != Role::system)) {
      add({Role::system, *format.default_system});
    }
    for (const ChatTurn& turn : conversation) add(turn);
  }

  Draft& draft() { return draft_; }

 private:
  void add(const ChatTurn& turn) {
    const bool misplaced =
        held_system_ ? turn.role != Role::user : turn.role == Role::system && !is_first_;
    if (format_.system_inside_user && misplaced) {
      fail("in the {} format, a system message must come first and a user's next", format_.name);
    }
    is_first_ = false;
    switch (turn.role) {
      case Role::system: return add_system(turn);
      case Role::user: return add_user(turn);
      case Role::assistant: return add_assistant(turn);
    }
  }

  void add_system(const ChatTurn& turn) {
    if (!format_.system_inside_user) return draft_.add(format_.system, shown(turn.content));
    held_system_ = replace_all(format_.system, "{content}", turn.content);
  }

  void add_user(const ChatTurn& turn) {
    std::string content = held_system_.value_or("") + turn.content;
    held_system_.reset();
    if (!turn.input.empty() && format_.user_with_input) {
      return draft_.add(*format_.user_with_input, shown(content), turn.input);
    }
    if (!turn.input.empty()) content.append(kInputSeparator).append(turn.input);
    draft_.add(format_.user, shown(content));
  }

  void add_assistant(const ChatTurn& turn) {
    const bool reported = on_answer_ && turn.trained && !trimmed(turn.content).empty();
    draft_.add(format_.generation_prompt);
    const std::vector<int32_t> prompt = reported ? draft_.ids() : std::vector<int32_t>();
    draft_.add(format_.assistant, shown(turn.content));
    draft_.add(format_.end);
    if (reported) on_answer_(prompt, draft_.ids());
    draft_.add(format_.after_end);
  }

  std::string_view shown(std::string_view content) const {
    return format_.trim ? trimmed(content) : content;
  }

  const ChatTemplate& format_;
  Draft draft_;
  OnAnswer on_answer_;
  std::optional<std::string> held_system_;  ///< Waits for the user turn that it goes into.
  bool is_first_ = true;
};

int32_t end_token_of(const ChatTemplate& format, const Tokenizer& tokenizer) {
  check_placeholders(format);
  Draft draft(tokenizer);
  draft.add(format.end);
  const std::vector<int32_t> ids = draft.ids();
  if (ids.size() == 1) return ids[0];
  fail(
      "the {} format ends an answer with {}, which is {} tokens of this tokenizer and not one. "
      R"(Give --sft-template another format, or a file with "end": "{{eos}}")",
      format.name, excerpt(format.end), ids.size());
}

}  // namespace

ConversationEncoder::ConversationEncoder(ChatTemplate format, const Tokenizer& tokenizer)
    : format_(std::move(format)),
      tokenizer_(tokenizer),
      end_of_turn_(end_token_of(format_, tokenizer)) {}

std::vector<int32_t> ConversationEncoder::encode(const Conversation& conversation) const {
  return Transcript(format_, tokenizer_, conversation).draft().ids();
}

std::vector<int32_t> ConversationEncoder::encode_prompt(const Conversation& conversation) const {
  Transcript transcript(format_, tokenizer_, conversation);
  transcript.draft().add(format_.generation_prompt);
  return transcript.draft().ids();
}

std::vector<bool> ConversationEncoder::trained_tokens(const Conversation& conversation,
                                                      std::span<const int32_t> ids) const {
  std::vector<bool> trained(ids.size());
  const auto mark = [&](std::span<const int32_t> prompt, std::span<const int32_t> answered) {
    const size_t begin = std::ranges::mismatch(ids, prompt).in1 - ids.begin();
    for (size_t at = begin; at < std::min(answered.size(), ids.size()); ++at) trained[at] = true;
  };
  const Transcript transcript(format_, tokenizer_, conversation, mark);
  return trained;
}

}  // namespace bevatron
