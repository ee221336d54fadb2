#pragma once

#include "data/questions/question_set.h"
#include "data/sources/data_source.h"

namespace bevatron {

/// The questions and answers of Retro's fine-tuning.
struct QuestionData {
  struct Member {
    QuestionSet records;
    std::optional<double> weight;  ///< By default, the number of its records.
  };

  ChatTemplate format;
  std::vector<Member> train;
  std::vector<Member> held_out;  ///< For both validation and test.
  bool answer_loss_only = false;
  /// The size of a record's neighbours, which are all token 0; none where they are not read.
  int64_t neighbour_tokens = 0;

  const std::vector<Member>& of(Part part) const { return part == Part::train ? train : held_out; }
};

/// Each set of a blend is read to its end, and then again. A sample ends with its last token that
/// has a loss. DataHistory::megatron_questions changes both, and keeps over-long records, cut.
std::shared_ptr<const DataSource> question_source(QuestionData data);

}  // namespace bevatron
