#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "data/tokenizers/bpe_description.h"

namespace bevatron {

/// Finds added tokens in text: the leftmost, and of those the longest.
class AddedTokenFinder {
 public:
  explicit AddedTokenFinder(std::vector<AddedToken> tokens);

  bool contains(int32_t id) const;

  /// Cuts `text` into ordinary stretches, none empty, and tokens, and reports them in order.
  template <class OnText, class OnToken>
  void split(std::string_view text, const OnText& on_text, const OnToken& on_token) const {
    while (!text.empty()) {
      const Match match = find(text);
      if (match.begin > 0) on_text(text.substr(0, match.begin));
      if (match.id >= 0) on_token(match.id);
      text.remove_prefix(match.end);
    }
  }

 private:
  /// With the blanks that the token strips. If there is no token: the end of the text, and id -1.
  struct Match {
    size_t begin;
    size_t end;
    int32_t id;
  };

  Match find(std::string_view text) const;
  const AddedToken* longest_prefix(std::string_view text) const;

  std::vector<AddedToken> tokens_;  ///< Sorted by content.
  std::array<bool, 256> is_first_byte_{};
};

}  // namespace bevatron
