#include "data/questions/question_reader.h"

#include "base/error.h"
#include "data/chat/json_records.h"

namespace bevatron {
namespace {

using namespace json_records;

constexpr std::string_view kForms = "a record has question, and answer or answers";
constexpr size_t kMaxChoices = 26;

std::optional<std::string> answer_of(dom::object record) {
  Member answer = required(record, {"answers", "answer"});
  if (answer.value.is_array()) {
    const dom::array all = list_of(answer, "answers");
    if (all.size() == 0) return std::nullopt;
    answer.value = *all.begin();
  }
  if (answer.value.is_null()) return std::nullopt;
  if (!answer.value.is_object()) return text_of(answer);
  std::string text = text_of(required(answer.value.get_object().value_unsafe(), {"text"}));
  constexpr std::string_view kSpace = " \t\n\r\f\v";
  text.erase(text.find_last_not_of(kSpace) + 1);
  return text.erase(0, text.find_first_not_of(kSpace));
}

TitledText passage_of(dom::object record) {
  const auto passage = find(record, {"sub-paragraphs", "sub_paragraph"});
  if (!has_value(passage) || !passage->value.is_array()) return {.text = text_of(passage)};
  const dom::array pair = list_of(*passage, "a title and a text");
  if (pair.size() < 2) fail("'{}' must be a text, or a list of a title and a text", passage->key);
  return {text_of(Member{passage->key, pair.at(0).value_unsafe()}),
          text_of(Member{passage->key, pair.at(1).value_unsafe()})};
}

Question question_of(dom::object record) {
  Question question{text_of(required(record, {"question"})), {}, {passage_of(record)}};
  if (text_of(find(record, {"qa_type"})) != "multi_choice_qa") return question;
  const Member options = required(record, {"multichoice_options"});
  for (const dom::element option : list_of(options, "texts")) {
    question.choices.push_back(text_of(Member{options.key, option}));
  }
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
  json_records::read(file, kForms, [&](dom::object record, const RecordPlace& /*place*/) {
    take(question_of(record), answer_of(record));
  });
}

}  // namespace bevatron
