#include "retrieval/embed/words.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <span>
#include <utility>

#include "base/text.h"

namespace bevatron::retrieval {
namespace {

constexpr int32_t kReplacementCharacter = 0xFFFD;
constexpr int32_t kCapitalIWithDot = 0x130;
constexpr int32_t kCombiningDot = 0x307;

bool is_ideograph(int32_t letter) {
  constexpr std::pair<int32_t, int32_t> kRanges[] = {
      {0x3400, 0x4DBF},   {0x4E00, 0x9FFF},   {0xF900, 0xFAFF},   {0x20000, 0x2A6DF},
      {0x2A700, 0x2B81F}, {0x2B920, 0x2CEAF}, {0x2F800, 0x2FA1F},
  };
  return std::ranges::any_of(
      kRanges, [&](const auto& range) { return letter >= range.first && letter <= range.second; });
}

bool is_punctuation(int32_t letter) {
  if (letter < 0x80) return std::ispunct(letter) != 0;
  const utf8proc_category_t category = utf8proc_category(letter);
  return category >= UTF8PROC_CATEGORY_PC && category <= UTF8PROC_CATEGORY_PO;
}

class WordCollector {
 public:
  explicit WordCollector(const WordRules& rules) : rules_(rules) {}

  void take(int32_t letter) {
    if (letter == '\t' || letter == '\n' || letter == '\r') return end_word();
    switch (utf8proc_category(letter)) {
      case UTF8PROC_CATEGORY_ZS:
      case UTF8PROC_CATEGORY_ZL:
      case UTF8PROC_CATEGORY_ZP: return end_word();
      case UTF8PROC_CATEGORY_CC:
      case UTF8PROC_CATEGORY_CF:
      case UTF8PROC_CATEGORY_CO: return;
      default: break;
    }
    if (letter < 0x80) return append(letter);
    if (letter == kReplacementCharacter) return;
    const bool stands_alone = rules_.split_ideographs && is_ideograph(letter);
    if (stands_alone) end_word();
    rules_.strip_accents ? append_without_accents(letter) : append(letter);
    if (stands_alone) end_word();
  }

  std::vector<std::string> finish() && {
    end_word();
    return std::move(words_);
  }

 private:
  void append_without_accents(int32_t letter) {
    std::array<int32_t, 8> parts{};  // A canonical decomposition has at most four.
    const auto count =
        utf8proc_decompose_char(letter, parts.data(), parts.size(), UTF8PROC_DECOMPOSE, nullptr);
    for (const int32_t part : std::span(parts).first(count)) {
      if (utf8proc_category(part) != UTF8PROC_CATEGORY_MN) append(part);
    }
  }

  void append(int32_t letter) {
    const bool stands_alone = is_punctuation(letter);
    if (stands_alone) end_word();
    append_utf8(rules_.lower_case ? utf8proc_tolower(letter) : letter, word_);
    if (rules_.lower_case && letter == kCapitalIWithDot) append_utf8(kCombiningDot, word_);
    if (stands_alone) end_word();
  }

  void end_word() {
    if (!word_.empty()) words_.push_back(std::exchange(word_, {}));
  }

  WordRules rules_;
  std::string word_;
  std::vector<std::string> words_;
};

}  // namespace

std::vector<std::string> words_of(std::string_view text, const WordRules& rules) {
  WordCollector collector(rules);
  while (!text.empty()) {
    int32_t letter = 0;
    const auto length =
        utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &letter);
    if (length > 0) collector.take(letter);
    text.remove_prefix(std::max<int64_t>(length, 1));
  }
  return std::move(collector).finish();
}

}  // namespace bevatron::retrieval
