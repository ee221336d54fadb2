#pragma once

#include <string>
#include <variant>

#include <map>
#include "data/tokenizers/bpe_description.h"
#include "data/tokenizers/sentencepiece.h"
#include "data/tokenizers/tokenizer_class.h"

namespace bevatron {

/// What AutoTokenizer of transformers 5 makes of a folder.
struct AutoTokenizer {
  TokenizerClass type = TokenizerClass::generic;
  std::variant<BpeDescription, SentencePieceDescription> description;
  /// Whether a setting outside tokenizer.json has changed the rules that the generic class runs.
  bool is_patched = false;
  /// The texts of the tokens that have a role, by their keys in tokenizer_config.json.
  std::vector<std::pair<std::string, std::string>> roles;

  std::unique_ptr<Tokenizer> make() const;
};

/// Whatever would give other ids than transformers is refused by name. With `as_json`, a BPE
/// tokenizer is also given as the text of a tokenizer.json that needs no class.
AutoTokenizer read_auto_tokenizer(const Path& folder, std::string* as_json = nullptr);

/// For either kind of folder.
AutoTokenizer read_folder_tokenizer(const TokenizerSpec& spec);

/// The text of each token that has a role, such as "bos_token", as a chat template is given them.
std::map<std::string, std::string> read_special_tokens(const Path& folder);

/// Whether the folder has the files of a vocabulary.
bool holds_vocabulary(const Path& folder);
/// The files that belong to a folder's tokenizer, present or not.
std::vector<Path> auto_tokenizer_files(const Path& folder);

}  // namespace bevatron
