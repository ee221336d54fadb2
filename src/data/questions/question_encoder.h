#pragma once

#include <string_view>

#include "data/chat/conversation_encoder.h"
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
  std::vector<int32_t> answer(std::string_view text) const { return chat_.encode_answer(text); }
  int32_t end_of_turn() const { return chat_.end_of_turn(); }

 private:
  /// The whole prompt, with `passages` in their place.
  jinja::Text text_of(const Question& question, QuestionStyle style,
                      const std::string& passages) const;
  std::string passages_within(const Question& question, int64_t room) const;

  ChatTemplate format_;
  ConversationEncoder chat_;
  /// The start and the system message, after which patterns put the passages. A model's own
  /// template has no such place, so there they begin the user's turn.
  std::optional<jinja::Text> opening_;
};

}  // namespace bevatron
