#include "serve/choice.h"

#include <algorithm>

#include "serve/api_error.h"

namespace bevatron::serve {
namespace {

int64_t character_count(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
}

std::string text_of_ids(const Tokenizer& tokenizer, const std::vector<int32_t>& ids) {
  Detokenizer detokenizer(tokenizer);
  std::string text;
  for (const int32_t id : ids) text += detokenizer.add(id);
  return text + detokenizer.finish();
}

}  // namespace

Choice::Choice(const ApiRequest& request, const Tokenizer& tokenizer, size_t index,
               const std::vector<int32_t>& prompt)
    : request_(request),
      tokenizer_(tokenizer),
      detokenizer_(tokenizer),
      stops_(request.stops),
      calls_(request.tools) {
  if (request.endpoint == Endpoint::chat) return;
  prompt_text_ = std::get_if<std::string>(&request.prompts[index / request.choices]);
  if (request.echoes) unechoed_ = prompt;
  if (request.alternatives) {
    characters_ =
        character_count(prompt_text_ != nullptr ? *prompt_text_ : text_of_ids(tokenizer, prompt));
  }
}

void Choice::add(SequenceEvent event) {
  if (has_ended_) return;
  if (event.finish == Finish::failed) throw ApiError(500, event.error);
  if (!unechoed_.empty()) echo(std::move(event.prompt_scores));
  if (event.token) {
    ++generated_;
    const bool is_end = event.finish == Finish::stop;
    const std::string piece = is_end ? "" : detokenizer_.add(event.token->id);
    // lm-eval drops a completion's last score, so the end token must have one too.
    if (request_.alternatives && (!is_end || request_.endpoint == Endpoint::completions))
      news_.tokens.push_back({*std::move(event.token), true, characters_});
    characters_ += character_count(piece);
    write(piece);
  }
  if (event.finish != Finish::not_yet || stops_.found()) end(event.finish);
}

void Choice::echo(std::vector<ScoredToken> scores) {
  const std::vector<int32_t> ids = std::exchange(unechoed_, {});
  news_.text = prompt_text_ != nullptr ? *prompt_text_ : text_of_ids(tokenizer_, ids);
  if (!request_.alternatives) return;
  scores.insert(scores.begin(), {.id = ids[0]});
  Detokenizer pieces(tokenizer_);
  std::string_view rest = news_.text;
  int64_t offset = 0;
  size_t unplaced = 0;  // The bytes of the last tokens that the text spells otherwise.
  const auto pass = [&](size_t bytes) {
    offset += character_count(rest.substr(0, bytes));
    rest.remove_prefix(bytes);
  };
  for (ScoredToken& score : scores) {
    std::string piece = pieces.add(score.id);
    // A start token, and a space before the first word, are the tokenizer's and not the text's.
    if (offset == 0 && !rest.starts_with(piece) && piece.starts_with(' ')) piece.erase(0, 1);
    // Unicode's normal forms differ in size by at most three times.
    const size_t start = rest.substr(0, 3 * unplaced + piece.size()).find(piece);
    if (start != rest.npos) pass(start);
    news_.tokens.push_back({std::move(score), !news_.tokens.empty(), offset});
    if (start != rest.npos) pass(piece.size());
    unplaced = start == rest.npos || piece.empty() ? unplaced + piece.size() : 0;
  }
}

void Choice::write(std::string_view piece) { news_.text += calls_.add(stops_.add(piece)); }

void Choice::end(Finish finish) {
  has_ended_ = true;
  write(detokenizer_.finish());
  news_.text += calls_.add(stops_.finish());
  ToolCallFinder::Rest rest = calls_.finish();
  news_.text += rest.text;
  news_.calls = std::move(rest.calls);
  if (!request_.parallel_calls && !news_.calls.empty()) news_.calls.resize(1);
  const bool was_cut = !stops_.found() && finish != Finish::stop;
  news_.finish = was_cut ? "length" : news_.calls.empty() ? "stop" : "tool_calls";
}

}  // namespace bevatron::serve
