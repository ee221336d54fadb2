#include "data/chat/text_tokens.h"

#include <algorithm>

#include "data/tokenizers/spelling.h"

namespace bevatron {
namespace {

constexpr size_t kRetokenizedBytes = 16 << 20;
constexpr size_t kRetokenizedPerByte = 16;

/// Where each token begins and ends. Tokenizers add and drop spaces around
/// special tokens; with any other change to the text, there is no result.
std::optional<std::vector<std::pair<size_t, size_t>>> token_places(const Tokenizer& tokenizer,
                                                                   std::span<const int32_t> ids,
                                                                   std::string_view text) {
  std::vector<std::pair<size_t, size_t>> places;
  places.reserve(ids.size());
  size_t at = 0;
  for (const int32_t& id : ids) {
    const std::string bytes = tokenizer.decode({&id, 1});
    std::string_view token = bytes;
    if (!text.substr(at).starts_with(token)) {
      if (token.starts_with(' ') && text.substr(at).starts_with(token.substr(1))) {
        token.remove_prefix(1);
      } else {
        at = std::min(text.find_first_not_of(" \t\n", at), text.size());
        if (token.starts_with(' ')) token.remove_prefix(1);
        if (!text.substr(at).starts_with(token)) return std::nullopt;
      }
    }
    places.emplace_back(at, at + token.size());
    at += token.size();
  }
  if (!trimmed(text.substr(at)).empty()) return std::nullopt;
  return places;
}

/// A token from which the text can be tokenized anew with the same result, and its bytes.
struct Restart {
  size_t token = 0;
  size_t begin = 0;
  size_t end = 0;
};

/// The text's start, and each end of an answer if that is a special token.
std::vector<Restart> restarts_in(const TokenizedText& whole, int32_t end,
                                 const jinja::Text& end_text) {
  std::vector<Restart> restarts(1);
  const std::string& spelling = end_text.bytes;
  if (!end_text.marks.empty()) {
    for (const jinja::Mark& mark : whole.text.marks) {
      if (mark.source == end_text.marks[0].source) restarts.push_back({0, mark.begin, mark.end});
    }
  } else if (!spelling.empty() && whole.tokenizer.finds_in_text(end)) {
    const std::string& bytes = whole.text.bytes;
    for (size_t at = bytes.find(spelling); at != bytes.npos;
         at = bytes.find(spelling, restarts.back().end)) {
      restarts.push_back({0, at, at + spelling.size()});
    }
  }
  if (std::ranges::count(whole.ids, end) + 1 != std::ssize(restarts)) return {Restart()};
  for (size_t token = 0, next = 1; token < whole.ids.size(); ++token) {
    if (whole.ids[token] == end) restarts[next++].token = token;
  }
  return restarts;
}

}  // namespace

jinja::Text token_text(const Tokenizer& tokenizer, std::optional<int32_t> id, int32_t source) {
  if (!id) return {};
  std::string spelling = tokenizer.decode({&*id, 1});
  if (tokenizer.finds_in_text(*id)) return {std::move(spelling)};
  return jinja::Text::from_source(source == Script::kStartToken ? "<s>" : "</s>", source);
}

std::vector<int32_t> tokenize_text(const Tokenizer& tokenizer, const jinja::Text& text,
                                   size_t begin, size_t end) {
  const std::string_view bytes = std::string_view(text.bytes).substr(0, end);
  std::vector<int32_t> ids;
  for (auto mark = std::ranges::upper_bound(text.marks, begin, {}, &jinja::Mark::end);
       mark != text.marks.end() && mark->end <= end; ++mark) {
    const auto [first, last, source] = *mark;
    if ((source != Script::kStartToken && source != Script::kEndToken) || first < begin ||
        first == last)
      continue;
    tokenizer.encode(bytes.substr(begin, first - begin), ids);
    ids.push_back(source == Script::kEndToken ? tokenizer.eod() : tokenizer.bos().value());
    begin = last;
  }
  tokenizer.encode(bytes.substr(begin), ids);
  return ids;
}

std::optional<std::vector<bool>> TokenizedText::overlapping(
    std::span<const AnswerSpan> spans) const {
  const auto places = token_places(tokenizer, ids, text.bytes);
  if (!places) return std::nullopt;
  std::vector<bool> trained(ids.size());
  const auto count = [&](const auto& holds) {
    return std::ranges::partition_point(*places, holds) - places->begin();
  };
  for (const AnswerSpan& span : spans) {
    const auto first =
        count([&](auto place) { return place.second <= span.begin && place.first < span.begin; });
    const auto last = count([&](auto place) { return place.first < span.end; });
    std::fill(trained.begin() + first, trained.begin() + std::max(first, last), true);
  }
  return trained;
}

std::vector<bool> TokenizedText::after_prompts(std::span<const AnswerSpan> spans, int32_t end,
                                               const jinja::Text& end_text) const {
  const std::vector<Restart> restarts = restarts_in(*this, end, end_text);
  size_t work_left = kRetokenizedBytes + kRetokenizedPerByte * text.bytes.size();
  // How many ids the text has up to `place`, and how many of those are the whole text's.
  const auto count_before = [&](size_t place) {
    const Restart& from = *(std::ranges::upper_bound(restarts, place, {}, &Restart::end) - 1);
    if (place - from.begin > work_left) {
      fail(
          "its answers lie in too many pieces to be found among this tokenizer's tokens; choose "
          "another --sft-template");
    }
    work_left -= place - from.begin;
    const std::vector<int32_t> own = tokenize_text(tokenizer, text, from.begin, place);
    const auto shared = std::ranges::mismatch(ids.subspan(from.token), own).in2 - own.begin();
    return std::pair(from.token + own.size(), from.token + shared);
  };
  std::vector<bool> trained(ids.size());
  for (const AnswerSpan& span : spans) {
    const size_t last = span.end == text.bytes.size()
                            ? ids.size()
                            : std::min(count_before(span.end).first, ids.size());
    for (size_t at = count_before(span.begin).second; at < last; ++at) trained[at] = true;
  }
  return trained;
}

}  // namespace bevatron
