#include "data/questions/question_set.h"

#include <algorithm>

#include "base/error.h"

namespace bevatron {

QuestionSet::QuestionSet(std::string name, const std::vector<Path>& files,
                         const QuestionEncoder& encoder, int64_t seq_length)
    : name_(std::move(name)) {
  const QuestionStyle style = question_style(name_);
  const auto take = [&](const Question& question, const std::optional<std::string>& text) {
    if (!text) {
      ++unanswered_;
      return;
    }
    std::vector<int32_t> answer = encoder.answer(*text);
    std::vector<int32_t> prompt = encoder.prompt(question, style, seq_length - std::ssize(answer));
    if (prompt.empty()) fail("its prompt is empty; give it a question");
    if (std::ssize(prompt) + std::ssize(answer) > seq_length) {
      ++cut_;
      if (std::ssize(prompt) > seq_length) prompt.resize(std::max<int64_t>(seq_length - 1, 1));
      answer.resize(std::min<size_t>(answer.size(), seq_length - prompt.size()));
    }
    ids_.insert(ids_.end(), prompt.begin(), prompt.end());
    ids_.insert(ids_.end(), answer.begin(), answer.end());
    ids_.push_back(encoder.end_of_turn());
    offsets_.push_back(std::ssize(ids_));
    prompt_lengths_.push_back(static_cast<int32_t>(prompt.size()));
  };
  for (const Path& file : files) read_questions(file, take);
}

QuestionSet::Record QuestionSet::operator[](int64_t index) const {
  return {std::span(ids_).first(offsets_[index + 1]).subspan(offsets_[index]),
          prompt_lengths_[index]};
}

std::vector<Path> question_files(const Path& folder, const std::string& name, Part part) {
  const std::string start = name + (part == Part::train ? "_QA_train" : "_QA_dev");
  std::vector<Path> files;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(folder / name, ignored)) {
    const std::string file = entry.path().filename();
    if (part == Part::train ? file.starts_with(start) && file.ends_with(".json")
                            : file == start + ".json") {
      files.push_back(entry.path());
    }
  }
  std::ranges::sort(files);
  return files;
}

}  // namespace bevatron
