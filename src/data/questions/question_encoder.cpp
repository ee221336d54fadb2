#include "data/questions/question_encoder.h"

#include <algorithm>

#include "base/error.h"
#include "data/chat/conversation_encoder.h"

namespace bevatron {
namespace {

/// The wording for a template that has none of its own.
constexpr const char* kChoicesLead = "\nPick one of these:";
constexpr const char* kShortHint = " Reply in a few words.";
constexpr const char* kShortLead = " The answer is";
constexpr const char* kTrueOrFalseHint = " Reply with True or False.";
constexpr const char* kLongHint = " Reply in full sentences.";

}  // namespace

QuestionStyle question_style(std::string_view set_name) {
  const auto among = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::find(names, set_name) != names.end();
  };
  if (among({"open_inst", "oasst", "quiet_cockatoo", "quiet-cockatoo_commercial"})) {
    return QuestionStyle::whole_prompt;
  }
  if (among({"doc2dial", "quac", "qrecc", "sharc"})) return QuestionStyle::dialogue;
  if (among({"drop", "NarrativeQA", "QASC", "Quoref", "ROPES", "squad1.1", "squad2.0", "newsqa",
             "nq", "tqa"})) {
    return QuestionStyle::short_answer;
  }
  return set_name == "BoolQ" ? QuestionStyle::true_or_false : QuestionStyle::long_answer;
}

class QuestionEncoder::Draft {
 public:
  explicit Draft(const Tokenizer& tokenizer) : tokenizer_(tokenizer) {}

  void add_text(std::string_view text) { pending_ += text; }

  void add_pattern(std::string_view pattern, std::string_view content = {}) {
    for (const auto& [kind, text] : split_pattern(pattern)) {
      switch (kind) {
        case PatternPart::Kind::bos: add_id(tokenizer_.bos()); break;
        case PatternPart::Kind::eos: add_id(tokenizer_.eod()); break;
        default: add_text(kind == PatternPart::Kind::text ? text : content);
      }
    }
  }

  std::vector<int32_t> finish() {
    flush();
    return std::move(ids_);
  }

 private:
  void add_id(std::optional<int32_t> id) {
    if (!id) return;
    flush();
    ids_.push_back(*id);
  }

  void flush() {
    if (!pending_.empty()) tokenizer_.encode(pending_, ids_);
    pending_.clear();
  }

  const Tokenizer& tokenizer_;
  std::string pending_;
  std::vector<int32_t> ids_;
};

QuestionEncoder::QuestionEncoder(ChatTemplate format, const Tokenizer& tokenizer)
    : format_(std::move(format)),
      tokenizer_(tokenizer),
      end_of_turn_(ConversationEncoder(format_, tokenizer).end_of_turn()) {}

void QuestionEncoder::add_opening(Draft& draft) const {
  draft.add_pattern(format_.start);
  if (format_.default_system) draft.add_pattern(format_.system, *format_.default_system);
}

void QuestionEncoder::add_turn(Draft& draft, const Question& question, QuestionStyle style) const {
  std::string text = question.text;
  if (!question.choices.empty()) text += format_.choices_lead.value_or(kChoicesLead);
  char letter = 'A';
  for (const std::string& choice : question.choices) {
    text += fmt::format(" ({}) {}", letter++, choice);
  }
  switch (style) {
    case QuestionStyle::whole_prompt:
    case QuestionStyle::dialogue: draft.add_text(text); return;
    case QuestionStyle::short_answer: text += format_.short_answer_hint.value_or(kShortHint); break;
    case QuestionStyle::true_or_false:
      text += format_.true_or_false_hint.value_or(kTrueOrFalseHint);
      break;
    case QuestionStyle::long_answer: text += format_.long_answer_hint.value_or(kLongHint); break;
  }
  draft.add_pattern(format_.user, text);
  draft.add_pattern(format_.generation_prompt);
  if (style == QuestionStyle::short_answer) {
    draft.add_text(format_.short_answer_lead.value_or(kShortLead));
  }
}

std::string QuestionEncoder::passages_within(const Question& question, int64_t room) const {
  std::string text;
  for (const auto& [title, source] : question.passages) {
    text += fmt::format("title: {}, source: {}\n\n", title, source);
  }
  std::vector<int32_t> ids;
  if (!text.empty()) tokenizer_.encode(text, ids);
  if (std::ssize(ids) <= room) return text;

  // Decoding may add a leading space, and may end inside a character.
  const std::string kept = tokenizer_.decode(std::span(ids).first(std::max<int64_t>(room, 0)));
  size_t size = std::min(kept.size() - (kept.starts_with(' ') ? 1 : 0), text.size());
  while (size > 0 && (static_cast<unsigned char>(text[size]) & 0xC0) == 0x80) --size;
  return text.substr(0, size);
}

std::vector<int32_t> QuestionEncoder::prompt(const Question& question, QuestionStyle style,
                                             int64_t room) const {
  Draft draft(tokenizer_);
  add_opening(draft);
  if (style != QuestionStyle::whole_prompt) {
    Draft turn(tokenizer_);
    add_turn(turn, question, style);
    const int64_t taken = std::ssize(Draft(draft).finish()) + std::ssize(turn.finish());
    draft.add_text(passages_within(question, room - taken));
  }
  add_turn(draft, question, style);
  return draft.finish();
}

std::vector<int32_t> QuestionEncoder::answer(std::string_view text) const {
  Draft draft(tokenizer_);
  draft.add_pattern(format_.assistant, text);
  return draft.finish();
}

}  // namespace bevatron
