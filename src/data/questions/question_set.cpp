#include "data/questions/question_set.h"

#include <algorithm>

#include "base/error.h"

namespace bevatron {

QuestionSet::QuestionSet(std::string name, const std::vector<Path>& files,
                         const QuestionEncoder& encoder, int64_t seq_length)
    : name_(std::move(name)) {
  const QuestionStyle style = question_style(name_);
  std::vector<int32_t> ids;
  const auto store = [&](std::span<const int32_t> prompt, std::span<const int32_t> answer) {
    const Entry entry{std::ssize(ids), static_cast<int32_t>(prompt.size() + answer.size() + 1),
                      static_cast<int32_t>(prompt.size())};
    ids.insert(ids.end(), prompt.begin(), prompt.end());
    ids.insert(ids.end(), answer.begin(), answer.end());
    ids.push_back(encoder.end_of_turn());
    return entry;
  };
  const auto take = [&](const Question& question, const std::optional<std::string>& text) {
    if (!text) {
      ++unanswered_;
      return;
    }
    const std::vector<int32_t> answer = encoder.answer(*text);
    const int64_t room = seq_length - std::ssize(answer);
    std::vector<int32_t> prompt = encoder.prompt(question, style, room);
    if (prompt.empty()) fail("its prompt is empty; give it a question");
    if (std::ssize(prompt) <= room) {
      cut_entries_.push_back(entries_.emplace_back(store(prompt, answer)));
      return;
    }
    const size_t kept =
        std::ssize(prompt) > seq_length ? std::max<int64_t>(seq_length - 1, 1) : prompt.size();
    cut_entries_.push_back(
        store(std::span(prompt).first(kept),
              std::span(answer).first(std::min<size_t>(answer.size(), seq_length - kept))));
    // A passage that was cut may tokenize a little longer than its room.
    for (int64_t less = room; std::ssize(prompt) > room && less > 0;) {
      less -= std::ssize(prompt) - room;
      prompt = encoder.prompt(question, style, less);
    }
    if (!prompt.empty() && std::ssize(prompt) <= room) {
      entries_.push_back(store(prompt, answer));
    } else {
      length_for_all_ = std::max(length_for_all_, std::ssize(prompt) + std::ssize(answer));
    }
  };
  for (const Path& file : files) read_questions(file, take);
  ids_ = std::make_shared<const std::vector<int32_t>>(std::move(ids));
}

QuestionSet QuestionSet::with_cut_records() const {
  QuestionSet set = *this;
  set.entries_ = cut_entries_;
  return set;
}

QuestionSet::Record QuestionSet::operator[](int64_t index) const {
  const Entry& entry = entries_[index];
  return {std::span(*ids_).subspan(entry.offset, entry.length), entry.prompt_length};
}

int64_t QuestionSet::token_count() const {
  int64_t count = 0;
  for (const Entry& entry : entries_) count += entry.length;
  return count;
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
