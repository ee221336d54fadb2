#include "infer/detokenizer.h"

#include <bit>
#include <utility>

namespace bevatron {
namespace {

constexpr std::string_view kReplacementCharacter = "\xEF\xBF\xBD";

/// The bytes of the character that `text` starts, or 0 if it starts none; and how many are there.
std::pair<size_t, size_t> first_character(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return {1, 1};
  if (lead < 0xC2 || lead > 0xF4) return {0, 1};
  const auto wanted = static_cast<size_t>(std::countl_one(lead));
  // The second byte's range rules out overlong forms, surrogates and what lies past U+10FFFF.
  uint8_t low = 0x80;
  uint8_t high = 0xBF;
  if (lead == 0xE0) low = 0xA0;
  if (lead == 0xF0) low = 0x90;
  if (lead == 0xED) high = 0x9F;
  if (lead == 0xF4) high = 0x8F;
  size_t found = 1;
  for (; found < wanted && found < text.size(); ++found, low = 0x80, high = 0xBF) {
    if (const auto byte = static_cast<uint8_t>(text[found]); byte < low || byte > high) break;
  }
  return {wanted, found};
}

}  // namespace

std::string Detokenizer::add(int32_t id) {
  held_ += tokenizer_->decode({&id, 1});
  std::string piece;
  std::string_view rest = held_;
  while (!rest.empty()) {
    const auto [wanted, found] = first_character(rest);
    if (found < wanted && found == rest.size()) break;
    piece += found == wanted ? rest.substr(0, found) : kReplacementCharacter;
    rest.remove_prefix(found);
  }
  held_.erase(0, held_.size() - rest.size());
  return piece;
}

std::string Detokenizer::finish() {
  return std::string(std::exchange(held_, {}).empty() ? "" : kReplacementCharacter);
}

}  // namespace bevatron
