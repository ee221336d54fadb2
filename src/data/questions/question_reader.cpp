#include "data/questions/question_reader.h"

#include "base/error.h"
#include "data/chat/json_records.h"

namespace bevatron {
namespace {

using namespace json_records;

constexpr std::string_view kForms = "a record has question, and answer or answers";
constexpr size_t kMaxChoices = 26;

/// The first item of a list, or any other value itself; nothing for an empty list or null.
std::optional<Member> first_of(Member member) {
  if (member.value.is_array()) {
    const dom::array all = list_of(member, "answers");
    if (all.size() == 0) return std::nullopt;
    member.value = *all.begin();
  }
  return member.value.is_null() ? std::nullopt : std::optional(member);
}

std::optional<std::string> answer_of(dom::object record) {
  const auto answer = first_of(required(record, {"answers", "answer"}));
  if (!answer) return std::nullopt;
  if (!answer->value.is_object()) return text_of(answer);
  // Hugging Face's copies of SQuAD have one object, whose text is a list.
  const auto inner = first_of(required(answer->value.get_object().value_unsafe(), {"text"}));
  if (!inner) return std::nullopt;
  std::string text = text_of(inner);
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
