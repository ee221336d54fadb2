#include "tasks/layouts.h"

#include <unicode/bytestream.h>
#include <unicode/casemap.h>
#include <unicode/stringoptions.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "base/text.h"
#include "data/chat/field.h"
#include "data/tokenizers/spelling.h"

namespace bevatron::tasks {
namespace {

constexpr std::string_view kLetters = "ABCDEFGHIJKLMNOPQRSTUVWXYZ";

std::string required_text(Field& owner, std::string_view key) {
  const Field field = owner.take_required({key});
  if (field.kind == Field::Kind::null) fail("'{}' is null; write a string", key);
  return field.as_text();
}

std::vector<std::string> texts_of(Field list) {
  list = std::move(list).unpacked();
  std::vector<std::string> texts;
  for (const Field& item : list.as_list("strings")) {
    if (item.kind == Field::Kind::null) fail("'{}' has a null; write strings", list.key);
    texts.push_back(item.as_text());
  }
  return texts;
}

void check_choice_count(size_t count) {
  if (count < 2 || count > kLetters.size())
    fail("it has {} choices, but must have from 2 to {}", count, kLetters.size());
}

/// A number from 0, or a letter from A.
void read_answer(const Field& answer, Problem& problem) {
  check_choice_count(problem.choices.size());
  const std::string text = answer.as_text();
  const std::string_view word = trimmed(text);
  problem.lacks_answer = word.empty();
  if (problem.lacks_answer) return;
  double place = -1;
  if (word.size() == 1 && kLetters.find(word[0]) != kLetters.npos) {
    place = word[0] - 'A';
  } else if (std::from_chars(word.begin(), word.end(), place).ptr != word.end()) {
    place = -1;
  }
  const int64_t count = std::ssize(problem.choices);
  problem.answer = place >= 0 && place < static_cast<double>(count) ? static_cast<int>(place) : -1;
  if (problem.answer >= 0 && static_cast<double>(problem.answer) == place) return;
  fail("'{}' is {}; write a number from 0 to {}, or a letter from A to {}", answer.key,
       excerpt(text), count - 1, kLetters[count - 1]);
}

/// Python's str.capitalize.
std::string capitalized(const std::string& text) {
  std::string result;
  icu::StringByteSink<std::string> sink(&result);
  UErrorCode status = U_ZERO_ERROR;
  icu::CaseMap::utf8ToTitle("", U_TITLECASE_WHOLE_STRING | U_TITLECASE_NO_BREAK_ADJUSTMENT, nullptr,
                            text, sink, nullptr, status);
  require(U_SUCCESS(status) != 0, "any text has a title case");
  return result;
}

/// Without the marks in brackets that WikiHow's articles have.
std::string without_marks(std::string_view marked) {
  const std::string text = replace_all(trimmed(marked), " [title]", ". ");
  std::string plain;
  size_t opening = plain.npos;  // A mark ends at its first closing bracket, and on its own line.
  for (const char letter : text) {
    if (letter == '[' && opening == plain.npos) opening = plain.size();
    plain += letter;
    if (letter == ']' && opening != plain.npos) plain.resize(opening);
    if (letter == ']' || letter == '\n') opening = plain.npos;
  }
  return replace_all(plain, "  ", " ");
}

Problem read_hellaswag(Field& row) {
  std::string context;
  const bool is_published = row.find({"ctx_a"}) != nullptr || !row.has({"ctx"});
  if (!is_published) {
    context = required_text(row, "ctx");
  } else {
    context = required_text(row, "ctx_a") + " ";
    context += capitalized(row.take_required({"ctx_b"}).as_text());
  }
  if (is_published || row.has({"activity_label"}))
    context.insert(0, required_text(row, "activity_label") + ": ");
  Problem problem{Layout::hellaswag, without_marks(context)};
  for (const std::string& ending : texts_of(row.take({"endings"})))
    problem.choices.push_back(without_marks(ending));
  read_answer(row.take({"label"}), problem);
  return problem;
}

/// AI2's files keep the choices in the question, as objects. The hub's have a list for each key.
Problem read_arc(Field& row) {
  const std::string key(trimmed(row.take({"answerKey"}).as_text()));
  const Field* nested = row.find({"question"});
  const bool is_nested = nested != nullptr && nested->is_object();
  Field owner = is_nested ? row.take({"question"}) : std::move(row);
  Problem problem{Layout::arc, fmt::format("Question: {}\nAnswer:",
                                           required_text(owner, is_nested ? "stem" : "question"))};
  Field choices = owner.take_required({"choices"}).unpacked();
  std::vector<std::string> labels;
  if (choices.is_object()) {
    problem.choices = texts_of(choices.take_required({"text"}));
    labels = texts_of(choices.take_required({"label"}));
  } else {
    for (Field& choice : choices.as_list(R"(objects with "text" and "label")")) {
      problem.choices.push_back(required_text(choice, "text"));
      labels.push_back(required_text(choice, "label"));
    }
  }
  check_choice_count(problem.choices.size());
  if (labels.size() != problem.choices.size())
    fail("it has {} choices but {} labels", problem.choices.size(), labels.size());
  problem.lacks_answer = key.empty();
  problem.answer = std::ranges::find(labels, key) - labels.begin();
  if (!problem.lacks_answer && problem.answer == std::ssize(labels))
    fail("'answerKey' is {}, which is no choice's label", excerpt(key));
  return problem;
}

/// "anatomy" for anatomy_test.csv.
std::string subject_in_name(const Path& file) {
  std::string name = file.filename();
  name = name.substr(0, name.find('.'));
  for (const std::string_view split : {"_test", "_val", "_dev"}) {
    if (name.ends_with(split)) return name.substr(0, name.size() - split.size());
  }
  return {};
}

Problem read_mmlu(Field& row, const Path& file) {
  std::vector<std::string> options;
  if (row.find({"choices"}) != nullptr) {
    options = texts_of(row.take({"choices"}));
  } else if (row.find({"choice0"}) != nullptr) {
    for (size_t at = 0; at < kLetters.size() && row.find({fmt::format("choice{}", at)}) != nullptr;
         ++at)
      options.push_back(required_text(row, fmt::format("choice{}", at)));
  } else {
    for (size_t at = 0; at < kLetters.size() && row.find({kLetters.substr(at, 1)}) != nullptr; ++at)
      options.push_back(required_text(row, kLetters.substr(at, 1)));
  }
  check_choice_count(options.size());
  const std::string subject =
      row.has({"subject"}) ? required_text(row, "subject") : subject_in_name(file);
  Problem problem{.layout = Layout::mmlu, .lacks_subject = subject.empty()};
  if (!subject.empty()) {
    problem.context =
        fmt::format("The following are multiple choice questions (with answers) about {}.\n\n",
                    replace_all(subject, "_", " "));
  }
  problem.context += trimmed(required_text(row, "question"));
  for (size_t at = 0; at < options.size(); ++at) {
    problem.context += fmt::format("\n{}. {}", kLetters[at], options[at]);
    problem.choices.emplace_back(1, kLetters[at]);
  }
  problem.context += "\nAnswer:";
  read_answer(row.take({"answer"}), problem);
  return problem;
}

Problem read_lambada(Field& row) {
  const std::string text = required_text(row, "text");
  if (trimmed(text).empty()) fail("its 'text' is empty; remove the record");
  const size_t space = text.rfind(' ');
  return {
      Layout::lambada, text.substr(0, space == text.npos ? 0 : space), {text.substr(space + 1)}};
}

}  // namespace

std::string_view name_of(Layout layout) {
  constexpr std::array kNames{"HellaSwag", "ARC", "MMLU", "LAMBADA"};
  return kNames[static_cast<size_t>(layout)];
}

Problem read_problem(std::string_view json, const Path& file) {
  Field row = parse_field(json);
  const auto has = [&](std::initializer_list<std::string_view> keys) {
    return row.find(keys) != nullptr;
  };
  if (has({"endings"})) return read_hellaswag(row);
  if (has({"answerKey"})) return read_arc(row);
  if (has({"question"}) && has({"choices", "choice0", "A"})) return read_mmlu(row, file);
  if (has({"text"}) && !has({"label", "answer", "choices", "target"})) return read_lambada(row);
  fail(
      "it has {}, but a task's record has ctx_a, ctx_b, endings and label (HellaSwag); question, "
      "choices and answerKey (ARC); question, choices and answer, or six cells of CSV that end "
      "with a letter from A to D (MMLU); or only a text (LAMBADA)",
      row.keys());
}

std::vector<std::string> mmlu_columns(std::span<const std::string> cells) {
  std::vector<std::string> columns{"question", "A", "B", "C", "D", "answer"};
  while (cells.size() > columns.size() && cells.back().empty())
    cells = cells.first(cells.size() - 1);
  if (cells.size() != columns.size()) return {};
  const std::string_view answer = trimmed(cells.back());
  const auto names = [&](std::string_view key) {
    return std::ranges::any_of(cells, [&](auto& cell) { return is_same_key(trimmed(cell), key); });
  };
  // A header may end with a choice's letter too.
  const bool is_row = answer.size() == 1 && answer[0] >= 'A' && answer[0] <= 'D' &&
                      !(names("question") && names("answer"));
  return is_row ? columns : std::vector<std::string>();
}

}  // namespace bevatron::tasks
