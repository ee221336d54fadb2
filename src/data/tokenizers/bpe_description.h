#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "data/tokenizer.h"
#include "data/tokenizers/pattern.h"

namespace bevatron {

/// A vocabulary and its merges, spelled as in their files.
struct BpeVocabulary {
  std::unordered_map<std::string, int32_t> ids;
  std::vector<std::pair<std::string, std::string>> merges;  ///< The first has priority.
  /// Words start as bytes in GPT-2's spelling, rather than as characters.
  bool byte_level = false;
  bool byte_fallback = false;  ///< A character with no token becomes byte pieces.
  bool ignore_merges = false;  ///< A word that is a token is taken whole.
  /// For what still has no token. Without it, that is dropped if `drops_unknown`, else an error.
  std::optional<int32_t> unknown;
  bool fuses_unknown = false;
  bool drops_unknown = false;
};

/// A token that is found by its text before anything is merged.
struct AddedToken {
  std::string content;
  int32_t id = 0;
  bool normalized = false;  ///< It is looked for after normalisation, not before.
  bool strips_left = false;
  bool strips_right = false;
  bool special = false;
  bool is_sought = true;  ///< Otherwise a text that spells it is ordinary text.
};

/// One step from text to words. Each applies to every piece that the steps before it left.
struct TextStep {
  enum class Kind {
    nfc,
    nfkc,
    replace,          ///< `text` by `replacement`.
    prepend,          ///< `text`.
    ensure_prefix,    ///< Prepends `text` unless it is there.
    ensure_at_start,  ///< The same, for the piece that begins the input only.
    split,            ///< At the matches of the regular expression `text`.
  };
  Kind kind;
  std::string text;
  std::string replacement;
  Cut cut;

  bool operator==(const TextStep&) const = default;
};

/// A BPE tokenizer, whichever files it came from.
struct BpeDescription {
  std::string origin;  ///< Names the files in errors.
  std::vector<AddedToken> added_tokens;
  std::vector<TextStep> normalizer;  ///< Never splits.
  std::vector<TextStep> pre_tokenizer;
  BpeVocabulary vocabulary;
  int32_t eod = 0;
  std::optional<int32_t> bos;
  Framing framing;
  std::string fill_token;  ///< CodeLlama's class rearranges a text around it, and we refuse one.
};

}  // namespace bevatron
