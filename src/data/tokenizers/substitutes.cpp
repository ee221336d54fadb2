#include "data/tokenizers/substitutes.h"

#include <algorithm>
#include <array>
#include <cstdint>

#include "data/tokenizers/spelling.h"

namespace bevatron {
namespace {

enum Category : uint8_t { upper, lower, modifier, letter, mark, number, punctuation, symbol };

/// Of 3 and of 4 bytes for each Category, from scripts that no pattern singles out.
constexpr std::array<std::array<std::string_view, 2>, 8> kSubstitutes{{
    {"\u2C00", "\U00010400"},
    {"\u2C30", "\U00010428"},
    {"\u2D6F", "\U00016B40"},
    {"\u1681", "\U00010000"},
    {"\u2DE0", "\U000101FD"},
    {"\u1369", "\U00010107"},
    {"\u1361", "\U00010100"},
    {"\u2800", "\U0001D000"},
}};

struct Range {
  int32_t first;
  int32_t last;
  Category category;
};

/// What Unicode 15.0 to 16.0 added: Hugging Face knows these, and PCRE2 10.42 does not.
constexpr auto kRecent = std::to_array<Range>({{0x897, 0x897, mark},
                                               {0xCF3, 0xCF3, mark},
                                               {0xECE, 0xECE, mark},
                                               {0x1B4E, 0x1B4F, punctuation},
                                               {0x1B7F, 0x1B7F, punctuation},
                                               {0x1C89, 0x1C89, upper},
                                               {0x1C8A, 0x1C8A, lower},
                                               {0x2427, 0x2429, symbol},
                                               {0x2FFC, 0x2FFF, symbol},
                                               {0x31E4, 0x31E5, symbol},
                                               {0x31EF, 0x31EF, symbol},
                                               {0xA7CB, 0xA7CC, upper},
                                               {0xA7CD, 0xA7CD, lower},
                                               {0xA7DA, 0xA7DA, upper},
                                               {0xA7DB, 0xA7DB, lower},
                                               {0xA7DC, 0xA7DC, upper},
                                               {0x105C0, 0x105F3, letter},
                                               {0x10D40, 0x10D49, number},
                                               {0x10D4A, 0x10D4D, letter},
                                               {0x10D4E, 0x10D4E, modifier},
                                               {0x10D4F, 0x10D4F, letter},
                                               {0x10D50, 0x10D65, upper},
                                               {0x10D69, 0x10D6D, mark},
                                               {0x10D6E, 0x10D6E, punctuation},
                                               {0x10D6F, 0x10D6F, modifier},
                                               {0x10D70, 0x10D85, lower},
                                               {0x10D8E, 0x10D8F, symbol},
                                               {0x10EC2, 0x10EC4, letter},
                                               {0x10EFC, 0x10EFF, mark},
                                               {0x1123F, 0x11240, letter},
                                               {0x11241, 0x11241, mark},
                                               {0x11380, 0x11389, letter},
                                               {0x1138B, 0x1138B, letter},
                                               {0x1138E, 0x1138E, letter},
                                               {0x11390, 0x113B5, letter},
                                               {0x113B7, 0x113B7, letter},
                                               {0x113B8, 0x113C0, mark},
                                               {0x113C2, 0x113C2, mark},
                                               {0x113C5, 0x113C5, mark},
                                               {0x113C7, 0x113CA, mark},
                                               {0x113CC, 0x113D0, mark},
                                               {0x113D1, 0x113D1, letter},
                                               {0x113D2, 0x113D2, mark},
                                               {0x113D3, 0x113D3, letter},
                                               {0x113D4, 0x113D5, punctuation},
                                               {0x113D7, 0x113D8, punctuation},
                                               {0x113E1, 0x113E2, mark},
                                               {0x116D0, 0x116E3, number},
                                               {0x11B00, 0x11B09, punctuation},
                                               {0x11BC0, 0x11BE0, letter},
                                               {0x11BE1, 0x11BE1, punctuation},
                                               {0x11BF0, 0x11BF9, number},
                                               {0x11F00, 0x11F01, mark},
                                               {0x11F02, 0x11F02, letter},
                                               {0x11F03, 0x11F03, mark},
                                               {0x11F04, 0x11F10, letter},
                                               {0x11F12, 0x11F33, letter},
                                               {0x11F34, 0x11F3A, mark},
                                               {0x11F3E, 0x11F42, mark},
                                               {0x11F43, 0x11F4F, punctuation},
                                               {0x11F50, 0x11F59, number},
                                               {0x11F5A, 0x11F5A, mark},
                                               {0x1342F, 0x1342F, letter},
                                               {0x13440, 0x13440, mark},
                                               {0x13441, 0x13446, letter},
                                               {0x13447, 0x13455, mark},
                                               {0x13460, 0x143FA, letter},
                                               {0x16100, 0x1611D, letter},
                                               {0x1611E, 0x1612F, mark},
                                               {0x16130, 0x16139, number},
                                               {0x16D40, 0x16D42, modifier},
                                               {0x16D43, 0x16D6A, letter},
                                               {0x16D6B, 0x16D6C, modifier},
                                               {0x16D6D, 0x16D6F, punctuation},
                                               {0x16D70, 0x16D79, number},
                                               {0x18CFF, 0x18CFF, letter},
                                               {0x1B132, 0x1B132, letter},
                                               {0x1B155, 0x1B155, letter},
                                               {0x1CC00, 0x1CCEF, symbol},
                                               {0x1CCF0, 0x1CCF9, number},
                                               {0x1CD00, 0x1CEB3, symbol},
                                               {0x1D2C0, 0x1D2D3, number},
                                               {0x1DF25, 0x1DF2A, lower},
                                               {0x1E030, 0x1E06D, modifier},
                                               {0x1E08F, 0x1E08F, mark},
                                               {0x1E4D0, 0x1E4EA, letter},
                                               {0x1E4EB, 0x1E4EB, modifier},
                                               {0x1E4EC, 0x1E4EF, mark},
                                               {0x1E4F0, 0x1E4F9, number},
                                               {0x1E5D0, 0x1E5ED, letter},
                                               {0x1E5EE, 0x1E5EF, mark},
                                               {0x1E5F0, 0x1E5F0, letter},
                                               {0x1E5F1, 0x1E5FA, number},
                                               {0x1E5FF, 0x1E5FF, punctuation},
                                               {0x1F6DC, 0x1F6DC, symbol},
                                               {0x1F774, 0x1F776, symbol},
                                               {0x1F77B, 0x1F77F, symbol},
                                               {0x1F7D9, 0x1F7D9, symbol},
                                               {0x1F8B2, 0x1F8BB, symbol},
                                               {0x1F8C0, 0x1F8C1, symbol},
                                               {0x1FA75, 0x1FA77, symbol},
                                               {0x1FA87, 0x1FA89, symbol},
                                               {0x1FA8F, 0x1FA8F, symbol},
                                               {0x1FAAD, 0x1FAAF, symbol},
                                               {0x1FABB, 0x1FABF, symbol},
                                               {0x1FAC6, 0x1FAC6, symbol},
                                               {0x1FACE, 0x1FACF, symbol},
                                               {0x1FADA, 0x1FADC, symbol},
                                               {0x1FADF, 0x1FADF, symbol},
                                               {0x1FAE8, 0x1FAE9, symbol},
                                               {0x1FAF7, 0x1FAF8, symbol},
                                               {0x1FBCB, 0x1FBEF, symbol},
                                               {0x2B739, 0x2B739, letter},
                                               {0x2EBF0, 0x2EE5D, letter},
                                               {0x31350, 0x323AF, letter}});

constexpr int32_t kMongolianVowelSeparator = 0x180E;  // A space to PCRE2 alone.

/// Empty if the character needs none.
std::string_view substitute(Character character) {
  if (character.code_point < 0) return "\x1A";
  if (character.code_point < kRecent.front().first) return {};
  if (character.code_point == kMongolianVowelSeparator) return "\u2060";
  const auto* range = std::ranges::lower_bound(kRecent, character.code_point, {}, &Range::last);
  if (range == kRecent.end() || character.code_point < range->first) return {};
  return kSubstitutes[range->category][character.size - 3];
}

}  // namespace

std::string_view with_substitutes(std::string_view text, std::string& storage) {
  storage.clear();
  for (size_t at = 0; at < text.size();) {
    if (static_cast<uint8_t>(text[at]) < 0x80) {
      ++at;
      continue;
    }
    const Character character = first_character(text.substr(at));
    if (const std::string_view other = substitute(character); !other.empty()) {
      if (storage.empty()) storage = text;
      std::ranges::copy(other, &storage[at]);
    }
    at += character.size;
  }
  return storage.empty() ? text : storage;
}

}  // namespace bevatron
