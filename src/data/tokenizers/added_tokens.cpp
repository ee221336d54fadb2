#include "data/tokenizers/added_tokens.h"

#include <utf8proc.h>

#include <algorithm>

#include "data/tokenizers/spelling.h"

namespace bevatron {
namespace {

bool is_white_space(int32_t code_point) {
  if (code_point < 0) return false;
  const auto category = utf8proc_category(code_point);
  return (code_point >= '\t' && code_point <= '\r') || code_point == 0x85 ||
         category == UTF8PROC_CATEGORY_ZS || category == UTF8PROC_CATEGORY_ZL ||
         category == UTF8PROC_CATEGORY_ZP;
}

size_t end_of_blanks(std::string_view text, size_t at) {
  while (at < text.size()) {
    const Character character = first_character(text.substr(at));
    if (!is_white_space(character.code_point)) break;
    at += character.size;
  }
  return at;
}

size_t size_without_last_blanks(std::string_view text) {
  size_t size = 0;
  for (size_t at = end_of_blanks(text, 0); at < text.size(); at = end_of_blanks(text, size)) {
    size = at + first_character(text.substr(at)).size;
  }
  return size;
}

}  // namespace

AddedTokenFinder::AddedTokenFinder(std::vector<AddedToken> tokens) : tokens_(std::move(tokens)) {
  std::erase_if(tokens_,
                [](const AddedToken& token) { return token.content.empty() || !token.is_sought; });
  std::ranges::sort(tokens_, {}, &AddedToken::content);
  for (const AddedToken& token : tokens_) {
    is_first_byte_[static_cast<uint8_t>(token.content[0])] = true;
  }
}

bool AddedTokenFinder::contains(int32_t id) const {
  return std::ranges::find(tokens_, id, &AddedToken::id) != tokens_.end();
}

const AddedToken* AddedTokenFinder::longest_prefix(std::string_view text) const {
  while (!text.empty()) {
    // The last token that sorts up to `text` is the answer, or shares the answer with `text`.
    const auto after = std::ranges::upper_bound(
        tokens_, text, {}, [](const AddedToken& token) { return std::string_view(token.content); });
    if (after == tokens_.begin()) break;
    const AddedToken& token = *(after - 1);
    if (text.starts_with(token.content)) return &token;
    text = text.substr(0, std::ranges::mismatch(text, token.content).in1 - text.begin());
  }
  return nullptr;
}

AddedTokenFinder::Match AddedTokenFinder::find(std::string_view text) const {
  for (size_t at = 0; at < text.size() && !tokens_.empty(); ++at) {
    if (!is_first_byte_[static_cast<uint8_t>(text[at])]) continue;
    const AddedToken* token = longest_prefix(text.substr(at));
    if (token == nullptr) continue;
    const size_t end = at + token->content.size();
    return {token->strips_left ? size_without_last_blanks(text.substr(0, at)) : at,
            token->strips_right ? end_of_blanks(text, end) : end, token->id};
  }
  return {text.size(), text.size(), -1};
}

}  // namespace bevatron
