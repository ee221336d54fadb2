#pragma once

#include <string_view>

#include "data/chat/chat_template.h"
#include "data/questions/question_reader.h"
#include "data/tokenizer.h"

namespace bevatron {

/// How the questions of a data set are put. In Retro's fine-tuning data, the set's name decides.
enum class QuestionStyle {
  whole_prompt,  ///< The question follows the system message as it is, with no passages.
  dialogue,      ///< Passages, and then the question as it is, which holds its own turns.
  short_answer,  ///< This and the next two: passages, and a user's turn that ends with a hint.
  true_or_false,
  long_answer,
};

QuestionStyle question_style(std::string_view set_name);

/// Questions and answers to token ids, each tokenized by itself.
class QuestionEncoder {
 public:
  /// `tokenizer` must outlive this.
  QuestionEncoder(ChatTemplate format, const Tokenizer& tokenizer);

  /// The passages are cut so that the prompt has about `room` tokens at most; the rest never is.
  std::vector<int32_t> prompt(const Question& question, QuestionStyle style, int64_t room) const;
  std::vector<int32_t> answer(std::string_view text) const;
  int32_t end_of_turn() const { return end_of_turn_; }

 private:
  /// Text and, at {bos} and {eos}, ids.
  class Draft;

  void add_opening(Draft& draft) const;
  void add_turn(Draft& draft, const Question& question, QuestionStyle style) const;
  std::string passages_within(const Question& question, int64_t room) const;

  ChatTemplate format_;
  const Tokenizer& tokenizer_;
  int32_t end_of_turn_;
};

}  // namespace bevatron
