#include "tasks/task.h"

#include <algorithm>
#include <atomic>
#include <map>

#include "base/numbers.h"
#include "base/text.h"
#include "data/rows/file_names.h"
#include "data/rows/inputs.h"
#include "data/rows/reader.h"
#include "data/tokenizers/spelling.h"

namespace bevatron::tasks {
namespace {

std::vector<int32_t> ids_after_start(const Tokenizer& tokenizer, std::string_view text) {
  std::vector<int32_t> ids;
  tokenizer.encode(text, ids);
  const std::vector<int32_t> start = tokenizer.framing().before_prompt;
  if (ids.empty() || ids[0] != tokenizer.bos()) ids.insert(ids.begin(), start.begin(), start.end());
  return ids;
}

/// As in lm-eval, white space at the context's end counts as the choice's, and a choice's ids are
/// those of the whole text beyond as many as the context has by itself.
Record encode(const Problem& problem, const TaskReading& reading) {
  const Tokenizer& tokenizer = reading.tokenizer;
  const std::string_view words = trimmed(problem.context);
  Record record{.answer = problem.answer};
  if (words.empty()) {
    record.context = {tokenizer.bos().value_or(reading.start_id.value_or(tokenizer.eod()))};
  } else {
    record.context = ids_after_start(tokenizer, {problem.context.data(), words.end()});
  }
  for (const std::string& choice : problem.choices) {
    const std::string whole = problem.context + " " + choice;
    std::vector<int32_t> ids;
    if (words.empty()) {
      tokenizer.encode(whole, ids);
    } else {
      ids = ids_after_start(tokenizer, whole);
      ids.erase(ids.begin(), ids.begin() + std::min(std::ssize(ids), std::ssize(record.context)));
    }
    if (ids.empty() || record.context.empty())
      fail("the choice {} or its context has no token of its own; mend it", excerpt(choice));
    if (std::ssize(ids) > reading.window) {
      fail("the choice {} has {} tokens, but the model sees only {}", excerpt(choice), ids.size(),
           reading.window);
    }
    ids.shrink_to_fit();
    record.choices.push_back({std::move(ids), std::ranges::count_if(choice, [](char byte) {
                                return (byte & 0xC0) != 0x80;
                              })});
  }
  return record;
}

class TaskReader {
 public:
  TaskReader(const TaskReading& reading, const Log& log) : reading_(reading), log_(log) {}

  bool met_unanswered() const { return met_unanswered_; }

  Task read(const std::string& word, Part part) {
    const RowOptions options{.text_unit = TextUnit::line, .unnamed_columns = mmlu_columns};
    read_rows(expand_inputs({word}, part, log_), options, Log(),
              [this](RowChunk& chunk) { return read_chunk(chunk); });
    if (task_.records.empty()) fail("{} has no records; name a task's file", input_name(word));
    if (lacks_subject_) {
      log_.warn(
          "{}: the prompts do not open with their subject, as lm-eval's for MMLU do; add a column "
          "'subject', or name each file SUBJECT_test.csv",
          input_name(word));
    }
    const auto is_cut = [&](const Record& record) {
      return std::ranges::any_of(record.choices, [&](const Continuation& choice) {
        return std::ssize(record.context) + std::ssize(choice.ids) > reading_.window + 1;
      });
    };
    if (const int64_t cut = std::ranges::count_if(task_.records, is_cut); cut > 0) {
      log_.warn("{}: {} of the records lose their start, because the model sees only {} tokens",
                input_name(word), format_count(cut), reading_.window);
    }
    return std::move(task_);
  }

 private:
  struct Row {
    RowPlace place;
    Layout layout;
    Record record;
  };

  InOrder read_chunk(RowChunk& chunk) {
    std::vector<Row> rows;
    chunk.for_each([&](int64_t row) {
      const RowPlace place = chunk.place(row);
      if (reading_.limit && place.row > *reading_.limit) return;
      // Any file would pass for lines of text.
      if (chunk.form() == RowForm::text && form_of_name(place.file) != RowForm::text)
        fail("it is plain text; name the file .csv if it is a table, or .txt if it is LAMBADA's");
      const Problem problem = read_problem(chunk.json(row), place.file);
      if (problem.lacks_subject) lacks_subject_ = true;
      if (problem.lacks_answer) {
        met_unanswered_ = true;
        fail(
            "it has no answer; if this is a test set that keeps them secret, name the validation "
            "set");
      }
      rows.push_back({place, problem.layout, encode(problem, reading_)});
    });
    return [this, found = std::move(rows)]() mutable {
      for (Row& row : found) add(std::move(row));
    };
  }

  void add(Row row) {
    if (std::ssize(task_.records) == reading_.limit) return;
    if (!task_.records.empty() && row.layout != task_.layout) {
      fail("{} is in {}'s layout, but the records before it are in {}'s; keep the tasks apart",
           row.place.text(), name_of(row.layout), name_of(task_.layout));
    }
    task_.layout = row.layout;
    task_.records.push_back(std::move(row.record));
  }

  const TaskReading& reading_;
  const Log& log_;
  Task task_;
  std::atomic<bool> met_unanswered_ = false;
  std::atomic<bool> lacks_subject_ = false;
};

Task read_task(const std::string& word, const TaskReading& reading, const Log& log) {
  if (reading.part) return TaskReader(reading, log).read(word, *reading.part);
  TaskReader reader(reading, log);
  if (!folder_has_split(word, Part::valid)) return reader.read(word, Part::test);
  try {
    if (folder_has_split(word, Part::test)) return reader.read(word, Part::test);
  } catch (const Error&) {
    if (!reader.met_unanswered()) throw;
    log.info("the test split of {} has no answers", word);
  }
  return TaskReader(reading, log).read(word, Part::valid);
}

/// The last part of a path without its extensions, and so many of the folders above it.
std::string short_name(const std::string& word, size_t folders) {
  Path path = std::filesystem::absolute(word).lexically_normal();
  if (!path.has_filename()) path = path.parent_path();
  Path name = path.filename();
  if (has_compressed_name(name)) name = name.stem();
  if (form_of_name(name)) name = name.stem();
  for (; folders > 0 && path.parent_path().has_filename(); --folders) {
    path = path.parent_path();
    name = path.filename() / name;
  }
  return name;
}

std::vector<std::string> distinct_names(const std::vector<std::string>& words) {
  constexpr size_t kMostFolders = 4;
  std::vector<std::string> names(words.size());
  for (size_t folders = 0; folders <= kMostFolders + 1; ++folders) {
    std::map<std::string, int> uses;
    for (const std::string& name : names) ++uses[name];
    for (size_t at = 0; at < words.size(); ++at) {
      if (folders > 0 && uses[names[at]] == 1) continue;
      names[at] = folders <= kMostFolders ? short_name(words[at], folders) : words[at];
    }
  }
  return names;
}

}  // namespace

std::vector<Task> read_tasks(const std::vector<std::string>& words, const TaskReading& reading,
                             const Log& log) {
  const std::vector<std::string> names = distinct_names(words);
  std::vector<Task> tasks;
  for (size_t at = 0; at < words.size(); ++at) {
    if (std::ranges::count(words, words[at]) > 1)
      fail<UsageError>("the task {} is named twice; keep one", words[at]);
    tasks.emplace_back(read_task(words[at], reading, log)).name = names[at];
  }
  return tasks;
}

}  // namespace bevatron::tasks
