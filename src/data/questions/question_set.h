#pragma once

#include <span>

#include "data/pretraining_data.h"
#include "data/questions/question_encoder.h"

namespace bevatron {

/// One part of one named set, tokenized and cut to a sequence length.
class QuestionSet {
 public:
  struct Record {
    std::span<const int32_t> ids;  ///< The prompt, the answer and the end token.
    int32_t prompt_length = 0;
  };

  QuestionSet(std::string name, const std::vector<Path>& files, const QuestionEncoder& encoder,
              int64_t seq_length);

  const std::string& name() const { return name_; }
  int64_t size() const { return std::ssize(prompt_lengths_); }
  Record operator[](int64_t index) const;

  int64_t token_count() const { return std::ssize(ids_); }
  /// Records that were left out for want of an answer.
  int64_t unanswered() const { return unanswered_; }
  /// Records that lost part of their question or answer, not just of a passage.
  int64_t cut() const { return cut_; }

 private:
  std::string name_;
  std::vector<int32_t> ids_;
  std::vector<int64_t> offsets_{0};
  std::vector<int32_t> prompt_lengths_;
  int64_t unanswered_ = 0;
  int64_t cut_ = 0;
};

/// FOLDER/NAME/NAME_QA_train*.json in order, or for the other parts NAME_QA_dev.json.
std::vector<Path> question_files(const Path& folder, const std::string& name, Part part);

}  // namespace bevatron
