#include "data/jinja/strings.h"

#include <unicode/locid.h>
#include <unicode/stringoptions.h>
#include <unicode/uchar.h>
#include <unicode/unistr.h>

#include <algorithm>
#include <cstring>

#include "data/tokenizers/spelling.h"

namespace bevatron::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

/// The start of the character that ends at `end`.
size_t character_before(std::string_view text, size_t end) {
  size_t begin = end - 1;
  while (begin > 0 && end - begin < 4 && (text[begin] & 0xC0) == 0x80) --begin;
  return begin;
}

std::vector<Value> split_at_spaces(Run& run, const Text& text, int64_t most, bool from_right) {
  const std::string_view bytes = text.bytes;
  std::vector<std::pair<size_t, size_t>> words;
  const std::vector<size_t> offsets = characters_of(run, text);
  run.spend(offsets.size() / 2);
  for (size_t at = 0; at + 1 < offsets.size(); ++at) {
    if (is_space(bytes.substr(offsets[at], offsets[at + 1] - offsets[at]))) continue;
    if (words.empty() || words.back().second != offsets[at]) words.emplace_back(offsets[at], 0);
    words.back().second = offsets[at + 1];
  }
  if (most >= 0 && most < std::ssize(words) && from_right) {
    words.erase(words.begin(), words.end() - most - 1);
    words.front().first = 0;
  } else if (most >= 0 && most < std::ssize(words)) {
    words.resize(most + 1);
    words.back().second = bytes.size();
  }
  std::vector<Value> parts;
  parts.reserve(words.size());
  for (const auto& [begin, end] : words) parts.emplace_back(run.slice(text, begin, end));
  run.spend(3 * parts.size());
  return parts;
}

std::string cased(std::string_view text, Case wanted) {
  auto wide = icu::UnicodeString::fromUTF8({text.data(), static_cast<int32_t>(text.size())});
  std::string result;
  const icu::Locale& root = icu::Locale::getRoot();
  if (wanted == Case::title)
    return wide.toTitle(nullptr, root, U_TITLECASE_WHOLE_STRING).toUTF8String(result);
  return (wanted == Case::upper ? wide.toUpper(root) : wide.toLower(root)).toUTF8String(result);
}

bool begins_word(std::string_view previous, Case wanted) {
  if (wanted == Case::title) {
    return u_hasBinaryProperty(first_character(previous).code_point, UCHAR_CASED) == 0;
  }
  return wanted == Case::word_starts &&
         (is_space(previous) || previous.find_first_of("-({[<") == 0);
}

}  // namespace

std::vector<size_t> characters_of(Run& run, const Text& text) {
  run.spend(1 + text.bytes.size() / 4);
  return character_offsets(text.bytes);
}

size_t find_text(Run& run, std::string_view text, std::string_view part, size_t from) {
  // Unlike std::string::find, memmem takes linear time on any input.
  const void* place = memmem(text.data() + from, text.size() - from, part.data(), part.size());
  const size_t at = place != nullptr ? static_cast<const char*>(place) - text.data() : kNowhere;
  run.spend_bytes(std::min(at, text.size()) - from + part.size());
  return at;
}

Text stripped(Run& run, const Text& text, const Text* characters, Ends ends) {
  const std::string_view bytes = text.bytes;
  const auto strips = [&](size_t begin, size_t end) {
    const std::string_view character = bytes.substr(begin, end - begin);
    run.spend(1);
    return characters != nullptr ? find_text(run, characters->bytes, character) != kNowhere
                                 : is_space(character);
  };
  size_t begin = 0;
  size_t end = bytes.size();
  while (ends != Ends::right && begin < end) {
    const size_t next = begin + first_character(bytes.substr(begin)).size;
    if (!strips(begin, next)) break;
    begin = next;
  }
  while (ends != Ends::left && begin < end) {
    const size_t last = std::max(character_before(bytes, end), begin);
    if (!strips(last, end)) break;
    end = last;
  }
  return run.slice(text, begin, end);
}

std::vector<Value> split_text(Run& run, const Text& text, const Text* separator, int64_t most,
                              bool from_right) {
  if (separator == nullptr) return split_at_spaces(run, text, most, from_right);
  if (separator->bytes.empty()) fail("cannot split at an empty string");
  run.spend(text);
  run.spend(*separator);
  std::string bytes = text.bytes;
  std::string mark = separator->bytes;
  if (from_right) {
    std::ranges::reverse(bytes);
    std::ranges::reverse(mark);
  }
  std::vector<Value> parts;
  for (size_t begin = 0; begin <= bytes.size(); --most) {
    const size_t end =
        std::min(most == 0 ? kNowhere : find_text(run, bytes, mark, begin), bytes.size());
    run.spend(3);
    parts.emplace_back(from_right ? run.slice(text, bytes.size() - end, bytes.size() - begin)
                                  : run.slice(text, begin, end));
    begin = end + mark.size();
  }
  if (from_right) std::ranges::reverse(parts);
  return parts;
}

std::vector<Value> split_lines(Run& run, const Text& text, bool keep_ends) {
  constexpr std::u32string_view kBreaks = U"\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029";
  const std::string_view bytes = text.bytes;
  std::vector<Value> lines;
  run.spend(bytes.size() / 4);
  size_t begin = 0;
  for (size_t at = 0; at < bytes.size();) {
    const auto [code_point, size] = first_character(bytes.substr(at));
    const size_t next = at + (bytes.substr(at, 2) == "\r\n" ? 2 : size);
    if (kBreaks.find(static_cast<char32_t>(code_point)) != kNowhere) {
      run.spend(3);
      lines.emplace_back(run.slice(text, begin, keep_ends ? next : at));
      begin = next;
    }
    at = next;
  }
  if (begin < bytes.size()) lines.emplace_back(run.slice(text, begin, bytes.size()));
  return lines;
}

Text replaced(Run& run, const Text& text, const Text& from, const Text& to, int64_t most) {
  Text result;
  size_t begin = 0;
  for (size_t at = 0; most != 0 && at <= text.bytes.size(); --most) {
    at = find_text(run, text.bytes, from.bytes, at);
    if (at == kNowhere) break;
    result.append(run.slice(text, begin, at));
    run.append(result, to);
    begin = at += from.bytes.size();
    if (from.bytes.empty()) {
      at += at < text.bytes.size() ? first_character(std::string_view(text.bytes).substr(at)).size
                                   : 1;
    }
  }
  result.append(run.slice(text, begin, text.bytes.size()));
  const bool has_one_source = text.marks.size() == 1 && to.marks.empty() &&
                              text.marks[0].end - text.marks[0].begin == text.bytes.size();
  return has_one_source ? text.rewritten(std::move(result.bytes)) : result;
}

Text in_case(Run& run, const Text& text, Case wanted) {
  run.spend(4 + text.bytes.size() / 4 + text.marks.size());
  const std::string_view bytes = text.bytes;
  if (wanted <= Case::upper) return text.rewritten(cased(bytes, wanted));
  std::string result;
  const std::vector<size_t> offsets = characters_of(run, text);
  run.spend(offsets.size());
  const Case initial = wanted == Case::word_starts ? Case::upper : Case::title;
  std::string_view previous;
  for (size_t at = 0; at + 1 < offsets.size(); ++at) {
    const std::string_view character = bytes.substr(offsets[at], offsets[at + 1] - offsets[at]);
    result += cased(character, at == 0 || begins_word(previous, wanted) ? initial : Case::lower);
    previous = character;
  }
  return text.rewritten(std::move(result));
}

Text html_escaped(Run& run, const Text& text) {
  if (text.is_markup) return text;
  Text result = text;
  for (const auto& [from, to] :
       {std::pair{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"'", "&#39;"}, {"\"", "&#34;"}}) {
    result = replaced(run, result, {from}, {to}, -1);
  }
  result.is_markup = true;
  return result;
}

}  // namespace bevatron::jinja
