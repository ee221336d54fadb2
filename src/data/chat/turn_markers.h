#pragma once

#include <string>
#include <string_view>

#include <vector>
#include "data/chat/chat_renderer.h"
#include "data/tokenizer.h"

namespace bevatron {

/// How a template opens and ends an answer, found by running it on a sample. A marker is a word
/// for which the tokenizer has an added token, or one that looks like <|im_end|> or [/INST].
class TurnMarkers {
 public:
  /// For a template that is known to mark its answers and their end.
  TurnMarkers() = default;
  /// `eos` spells the tokenizer's end token, which is a marker whatever it looks like.
  TurnMarkers(const ChatRenderer& renderer, const Tokenizer& tokenizer, const std::string& eos);

  /// What ends the last answer. If the template writes nothing there, what ends an earlier one.
  const std::string& end() const { return last_end_.empty() ? inner_end_ : last_end_; }
  bool ends_last_answer() const { return !last_end_.empty(); }

  /// How much of `written`, in which an answer's words begin at `words`, the model is given.
  /// `prompt` is what the template writes from the same place on when it asks for that answer.
  size_t prompt_size(std::string_view written, size_t words, std::string_view prompt) const;
  /// How much of `written`, which follows an answer, the model is to write. `closing` is what the
  /// template writes from the same place on when that answer is the last.
  size_t closing_size(std::string_view written, std::string_view closing) const;

 private:
  /// The marker, word or single character that `text` begins with.
  std::string_view first_piece(std::string_view text) const;
  bool is_marker(std::string_view piece) const;
  std::vector<std::string_view> markers_in(std::string_view text) const;
  /// Of the whole pieces that both begin with.
  size_t shared_size(std::string_view a, std::string_view b) const;

  std::vector<std::string> tokens_;  ///< The tokenizer's that stand around the sample's turns.
  std::string header_;               ///< What add_generation_prompt adds.
  std::string inner_end_;
  std::string last_end_;
};

}  // namespace bevatron
