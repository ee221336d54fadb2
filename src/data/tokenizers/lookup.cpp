#include "data/tokenizers/lookup.h"

namespace bevatron {

std::optional<int32_t> find_token(const Tokenizer& tokenizer, std::string_view text) {
  if (text.empty()) return std::nullopt;
  // Added tokens come last, and win.
  for (auto id = static_cast<int32_t>(tokenizer.vocab_size() - 1); id >= 0; --id) {
    if (tokenizer.decode({&id, 1}) == text) return id;
  }
  return std::nullopt;
}

}  // namespace bevatron
