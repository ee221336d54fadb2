#include "data/questions/question_encoder.h"

#include <algorithm>

#include "base/error.h"

namespace bevatron {
namespace {

/// The wording for a template that has none of its own.
constexpr const char* kChoicesLead = "\nPick one of these:";
constexpr const char* kShortHint = " Reply in a few words.";
constexpr const char* kShortLead = " The answer is";
constexpr const char* kTrueOrFalseHint = " Reply with True or False.";
constexpr const char* kLongHint = " Reply in full sentences.";

/// The question with its choices and its hint.
std::string worded(const Question& question, QuestionStyle style, const ChatTemplate& format) {
  std::string text = question.text;
  if (!question.choices.empty()) text += format.choices_lead.value_or(kChoicesLead);
  char letter = 'A';
  for (const std::string& choice : question.choices) {
    text += fmt::format(" ({}) {}", letter++, choice);
  }
  switch (style) {
    case QuestionStyle::short_answer: return text + format.short_answer_hint.value_or(kShortHint);
    case QuestionStyle::true_or_false:
      return text + format.true_or_false_hint.value_or(kTrueOrFalseHint);
    case QuestionStyle::long_answer: return text + format.long_answer_hint.value_or(kLongHint);
    default: return text;
  }
}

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

QuestionEncoder::QuestionEncoder(ChatTemplate format, const Tokenizer& tokenizer)
    : format_(std::move(format)), chat_(format_, tokenizer) {
  if (!format_.jinja && !(format_.system_inside_user && format_.default_system)) {
    opening_ = chat_.text_of({}, false);
  }
}

jinja::Text QuestionEncoder::text_of(const Question& question, QuestionStyle style,
                                     const std::string& passages) const {
  const std::string asked = worded(question, style, format_);
  Conversation turns{{Role::user, opening_ ? asked : passages + asked}};
  if (format_.jinja && format_.default_system) {
    turns.insert(turns.begin(), {Role::system, *format_.default_system});
  }
  jinja::Text text = opening_.value_or(jinja::Text());
  if (opening_) text.bytes += passages;
  if (opening_ && (style == QuestionStyle::whole_prompt || style == QuestionStyle::dialogue)) {
    text.bytes += asked;
    return text;
  }
  const jinja::Text whole = chat_.text_of(turns, true);
  text.append(whole.slice(opening_ ? opening_->bytes.size() : 0, whole.bytes.size()));
  if (style == QuestionStyle::short_answer) {
    text.bytes += format_.short_answer_lead.value_or(format_.jinja ? "" : kShortLead);
  }
  return text;
}

std::string QuestionEncoder::passages_within(const Question& question, int64_t room) const {
  std::string text;
  for (const auto& [title, source] : question.passages) {
    text += fmt::format("title: {}, source: {}\n\n", title, source);
  }
  std::vector<int32_t> ids;
  if (!text.empty()) chat_.tokenizer().encode(text, ids);
  if (std::ssize(ids) <= room) return text;

  // Decoding may add a leading space, and may end inside a character.
  const std::string kept =
      chat_.tokenizer().decode(std::span(ids).first(std::max<int64_t>(room, 0)));
  size_t size = std::min(kept.size() - (kept.starts_with(' ') ? 1 : 0), text.size());
  while (size > 0 && (static_cast<unsigned char>(text[size]) & 0xC0) == 0x80) --size;
  return text.substr(0, size);
}

std::vector<int32_t> QuestionEncoder::prompt(const Question& question, QuestionStyle style,
                                             int64_t room) const {
  const jinja::Text bare = text_of(question, style, "");
  if (style == QuestionStyle::whole_prompt) return chat_.ids_of(bare);
  // The passages will part the opening from the turn, so those two are counted apart.
  const size_t middle = opening_ ? opening_->bytes.size() : 0;
  const int64_t taken = std::ssize(chat_.ids_of(bare.slice(0, middle))) +
                        std::ssize(chat_.ids_of(bare.slice(middle, bare.bytes.size())));
  return chat_.ids_of(text_of(question, style, passages_within(question, room - taken)));
}

}  // namespace bevatron
