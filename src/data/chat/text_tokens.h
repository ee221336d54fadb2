#pragma once

#include <span>
#include <vector>

#include "data/chat/answer_spans.h"
#include "data/tokenizer.h"

namespace bevatron {

/// A special token for a template's variable; `source` is Script's for it. A tokenizer that finds
/// the token in text gets it as text, because its rules for the space that follows may depend on
/// it. For another, a mark holds the token's place.
jinja::Text token_text(const Tokenizer& tokenizer, std::optional<int32_t> id, int32_t source);

/// The ids of the bytes from `begin` up to `end`, tokenized by themselves.
std::vector<int32_t> tokenize_text(const Tokenizer& tokenizer, const jinja::Text& text,
                                   size_t begin = 0, size_t end = std::string::npos);

/// A text with its ids, among which it finds the spans of its answers.
struct TokenizedText {
  const Tokenizer& tokenizer;
  const jinja::Text& text;
  std::span<const int32_t> ids;

  /// The tokens that overlap a span, as in transformers. Nothing if the tokenizer changes the text
  /// in more than its spaces, so that the places of its tokens are not known.
  std::optional<std::vector<bool>> overlapping(std::span<const AnswerSpan> spans) const;
  /// For each span, all tokens from the first by which the ids part from those of its prompt.
  /// `end` is the token that ends an answer, with its text.
  std::vector<bool> after_prompts(std::span<const AnswerSpan> spans, int32_t end,
                                  const jinja::Text& end_text) const;
};

}  // namespace bevatron
