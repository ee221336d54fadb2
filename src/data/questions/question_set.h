#pragma once

#include <memory>
#include <span>

#include "base/files.h"
#include "data/parts.h"
#include "data/questions/question_encoder.h"

namespace bevatron {

/// One part of one named set, tokenized. A passage is cut to fit the sequence length, and a record
/// that is still too long is left out.
class QuestionSet {
 public:
  struct Record {
    std::span<const int32_t> ids;  ///< The prompt, the answer and the end token.
    int32_t prompt_length = 0;
  };

  QuestionSet(std::string name, const std::vector<Path>& files, const QuestionEncoder& encoder,
              int64_t seq_length);

  /// The set as Megatron reads it: a record that is too long loses the end of its answer, and then
  /// of its prompt.
  QuestionSet with_cut_records() const;

  const std::string& name() const { return name_; }
  int64_t size() const { return std::ssize(entries_); }
  Record operator[](int64_t index) const;

  int64_t token_count() const;
  /// Records that were left out for want of an answer.
  int64_t unanswered() const { return unanswered_; }
  int64_t too_long() const { return std::ssize(cut_entries_) - size(); }
  /// The sequence length at which none would be too long; 0 if none is.
  int64_t length_for_all() const { return length_for_all_; }

 private:
  struct Entry {
    int64_t offset = 0;
    int32_t length = 0;
    int32_t prompt_length = 0;
  };

  std::string name_;
  std::shared_ptr<const std::vector<int32_t>> ids_;
  std::vector<Entry> entries_;
  std::vector<Entry> cut_entries_;
  int64_t unanswered_ = 0;
  int64_t length_for_all_ = 0;
};

/// FOLDER/NAME/NAME_QA_train*.json in order, or for the other parts NAME_QA_dev.json.
std::vector<Path> question_files(const Path& folder, const std::string& name, Part part);

}  // namespace bevatron
