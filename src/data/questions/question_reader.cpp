#include "data/questions/question_reader.h"

#include "base/error.h"
#include "base/text.h"
#include "data/chat/field.h"
#include "data/rows/reader.h"

namespace bevatron {
namespace {

constexpr std::string_view kForms = "a record has question, and answer or answers";
constexpr size_t kMaxChoices = 26;

/// The first item of a list, or any other value itself; nothing for an empty list or null.
std::optional<Field> first_of(Field field) {
  if (field.is_list() && field.items.empty()) return std::nullopt;
  Field first = field.is_list() ? std::move(field.items.front()) : std::move(field);
  return first.kind == Field::Kind::null ? std::nullopt : std::optional(std::move(first));
}

std::optional<std::string> answer_of(Field& record) {
  auto answer = first_of(record.take({"answers", "answer"}));
  if (!answer) return std::nullopt;
  if (!answer->is_object()) return answer->as_text();
  // Hugging Face's copies of SQuAD have one object, whose text is a list.
  const auto inner = first_of(answer->take_required({"text"}));
  if (!inner) return std::nullopt;
  std::string text = inner->as_text();
  constexpr std::string_view kSpace = " \t\n\r\f\v";
  text.erase(text.find_last_not_of(kSpace) + 1);
  return text.erase(0, text.find_first_not_of(kSpace));
}

TitledText passage_of(Field& record) {
  const Field passage = record.take({"sub-paragraphs", "sub_paragraph"});
  if (!passage.is_list()) return {.text = passage.as_text()};
  if (passage.items.size() < 2)
    fail("'{}' must be a text, or a list of a title and a text", passage.key);
  return {passage.items[0].as_text(), passage.items[1].as_text()};
}

Question question_of(Field& record) {
  Question question{record.take({"question"}).as_text(), {}, {passage_of(record)}};
  if (record.take({"qa_type"}).as_text() != "multi_choice_qa") return question;
  Field options = record.take_required({"multichoice_options"});
  for (const Field& option : options.as_list("texts")) question.choices.push_back(option.as_text());
  if (question.choices.size() > kMaxChoices) {
    fail("'{}' has {} options, and there are letters for {}", options.key, question.choices.size(),
         kMaxChoices);
  }
  return question;
}

}  // namespace

void read_questions(
    const Path& file,
    const std::function<void(const Question&, const std::optional<std::string>& answer)>& take) {
  // On one thread, the chunks are worked on in order.
  read_rows({file}, {.threads = 1}, Log(), [&](RowChunk& chunk) {
    if (chunk.form() == RowForm::text) {
      fail("{} is neither a JSON array nor JSON Lines; save it as one of them, where {}",
           file.string(), kForms);
    }
    chunk.for_each([&](int64_t row) {
      Field record = parse_field(chunk.json(row));
      if (!record.is_object()) fail("{} is not an object; {}", excerpt(chunk.json(row)), kForms);
      const std::string keys = record.keys();
      for (const auto names :
           {std::initializer_list<std::string_view>{"question"}, {"answers", "answer"}}) {
        if (record.find(names) == nullptr)
          fail("there is no '{}' beside {}; add it", *names.begin(), keys);
      }
      const std::optional<std::string> answer = answer_of(record);
      take(question_of(record), answer);
    });
    return InOrder();
  });
}

}  // namespace bevatron
