#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/json.h"
#include "data/tokenizers/bpe_description.h"

// The tokenizer classes of transformers 5. All but the generic one take only the vocabulary and the
// merges from a folder, and bring their own rules.

namespace bevatron {

enum class TokenizerClass {
  generic,
  llama,
  code_llama,
  gemma,
  gpt2,
  gpt_neox,
  roberta,
  qwen2,
  qwen3_5
};

inline constexpr std::string_view kGenericClassName = "PreTrainedTokenizerFast";

bool reads_bytes(TokenizerClass type);

/// Nothing for a name that is empty or not one of these classes'.
std::optional<TokenizerClass> class_named(std::string_view name);

inline bool mentions_byte_level(std::string_view tokenizer_json) {
  return tokenizer_json.find("\"ByteLevel\"") != std::string_view::npos;
}

/// The class that AutoTokenizer takes. `declared` is the folder's tokenizer_class; it and
/// `model_type` may be empty. `byte_level` is the above, for its tokenizer.json. Any other
/// class is refused by name.
TokenizerClass choose_class(std::string_view declared, std::string_view model_type,
                            bool byte_level);

/// The keys of tokenizer_config.json that the class has a token for when they are absent.
std::vector<std::pair<std::string, std::string>> default_tokens(TokenizerClass type);

/// Gives a tokenizer.json the stages that the class builds from its `settings`, and drops all else
/// but the vocabulary, the merges and the post-processor. Not for the generic class.
void apply_class_rules(TokenizerClass type, const Json& settings, Json& document);

/// Whether the class, with those settings, would cut and merge a text as `description` does.
bool has_rules_of(TokenizerClass type, const Json& settings, const BpeDescription& description);

}  // namespace bevatron
