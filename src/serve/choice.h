#pragma once

#include <string>
#include <vector>

#include "infer/detokenizer.h"
#include "serve/api_request.h"
#include "serve/stop_strings.h"
#include "serve/tool_calls.h"

namespace bevatron::serve {

struct ShownToken {
  ScoredToken token;
  bool has_score = true;  ///< A prompt's first token has none.
  int64_t offset = 0;     ///< Of its start in the prompt and the answer together, in characters.
};

/// What a choice has gained.
struct ChoiceNews {
  std::string text;
  std::vector<ShownToken> tokens;  ///< Where log-probabilities are wanted.
  std::vector<ToolCall> calls;
  std::string_view finish;  ///< OpenAI's reason; empty while it goes on.

  bool empty() const { return text.empty() && tokens.empty() && finish.empty(); }
};

/// One answer, as it grows from the events of its sequence.
class Choice {
 public:
  /// `request` and `tokenizer` must outlive this. `index` counts the request's sequences.
  Choice(const ApiRequest& request, const Tokenizer& tokenizer, size_t index,
         const std::vector<int32_t>& prompt);

  /// Passes over events that come after its end. Throws a 500 for a sequence that has failed.
  void add(SequenceEvent event);
  ChoiceNews take_news() { return std::exchange(news_, {}); }

  bool has_ended() const { return has_ended_; }
  int64_t generated_tokens() const { return generated_; }

 private:
  void echo(std::vector<ScoredToken> scores);
  void write(std::string_view piece);
  void end(Finish finish);

  const ApiRequest& request_;
  const Tokenizer& tokenizer_;
  const std::string* prompt_text_ = nullptr;  ///< Null unless the prompt came as a text.
  std::vector<int32_t> unechoed_;
  Detokenizer detokenizer_;
  StopStrings stops_;
  ToolCallFinder calls_;
  ChoiceNews news_;
  int64_t characters_ = 0;
  int64_t generated_ = 0;
  bool has_ended_ = false;
};

}  // namespace bevatron::serve
