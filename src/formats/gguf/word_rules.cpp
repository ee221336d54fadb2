#include "formats/gguf/word_rules.h"

#include <fmt/core.h>

#include <string>
#include <vector>

#include "data/tokenizers/bpe_files.h"
#include "data/tokenizers/spelling.h"

namespace bevatron::gguf {
namespace {

struct WordRules {
  std::string_view name;
  std::vector<std::string> patterns;
  std::optional<bool> takes_whole_words;  ///< Absent where the published tokenizers differ.
};

std::vector<WordRules> known_word_rules() {
  constexpr std::string_view kSuffixes = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
  constexpr std::string_view kLead = R"([^\r\n\p{L}\p{N}]?)";
  constexpr std::string_view kUpper = R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])";
  constexpr std::string_view kLower = R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])";
  constexpr std::string_view kBlanks = R"(\s*[\r\n]+|\s+(?!\S)|\s+)";
  const auto by_letters = [&](std::string_view word, std::string_view number,
                              std::string_view mark) {
    return fmt::format(R"({}|{}{}+|{}| ?[^\s{}\p{{N}}]+[\r\n]*|{})", kSuffixes, kLead, word, number,
                       mark, kBlanks);
  };
  const auto by_case = [&](std::string_view suffix, std::string_view number) {
    return fmt::format(R"({0}{1}*{2}+{3}|{0}{1}+{2}*{3}|{4}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{5})",
                       kLead, kUpper, kLower, suffix, number, kBlanks);
  };
  const std::string cl100k = by_letters(R"(\p{L})", R"(\p{N}{1,3})", R"(\p{L})");
  return {{"gpt-2", {kGpt2Pattern}, false},
          {"smollm", {R"(\pN)", kGpt2Pattern}, false},
          {"llama-bpe", {cl100k}, true},
          {"dbrx", {cl100k}, false},
          {"qwen2", {by_letters(R"(\p{L})", R"(\p{N})", R"(\p{L})")}, false},
          {"qwen35", {by_letters(R"([\p{L}\p{M}])", R"(\p{N})", R"(\p{L}\p{M})")}, false},
          {"tekken", {by_case("", R"(\p{N})")}, true},
          {"gpt-4o", {by_case(fmt::format("{}?", kSuffixes), R"(\p{N}{1,3})")}, std::nullopt}};
}

}  // namespace

std::optional<std::string_view> name_of_word_rules(std::span<const TextStep> steps,
                                                   bool takes_whole_words) {
  std::vector<std::string> patterns;
  for (const TextStep& step : steps) {
    // The known patterns match every character, so dropping what lies between changes nothing.
    const bool isolates = step.cut == Cut{} || step.cut == Cut{Cut::Matches::removed, true};
    if (step.kind != TextStep::Kind::split || !isolates) return std::nullopt;
    patterns.push_back(replace_all(replace_all(step.text, "\r", R"(\r)"), "\n", R"(\n)"));
  }
  for (const WordRules& rules : known_word_rules()) {
    if (rules.patterns == patterns &&
        rules.takes_whole_words.value_or(takes_whole_words) == takes_whole_words) {
      return rules.name;
    }
  }
  return std::nullopt;
}

}  // namespace bevatron::gguf
