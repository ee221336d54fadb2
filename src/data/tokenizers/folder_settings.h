#pragma once

#include <nlohmann/json.hpp>

#include <map>

#include "data/tokenizers/bpe_description.h"
#include "data/tokenizers/piece_model.h"
#include "data/tokenizers/tokenizer_class.h"

namespace bevatron {

/// What the small files of a Hugging Face folder say about its tokenizer, merged as transformers 5
/// merges them.
class FolderSettings {
 public:
  explicit FolderSettings(const Path& folder);

  /// The file to name in errors.
  const Path& file() const { return file_; }
  const Json& values() const { return values_; }
  const Json& model_config() const { return model_config_; }
  std::string declared_class() const;
  std::string model_type() const;

  const std::vector<std::string>& roles() const { return roles_; }
  /// The text of the token that has a role such as "eos_token". Empty if none has.
  std::string role(const char* key) const;
  /// The same from special_tokens_map.json, which transformers does not always read.
  std::string mapped_role(const char* key) const;
  /// The tokens that were given an id, by that id.
  const std::map<int32_t, AddedToken>& listed_tokens() const { return listed_; }
  /// Those with a role, and the other special ones. They have no ids.
  std::vector<AddedToken> special_tokens() const;

  /// Gives the role to `text` unless the files name another token, or null.
  void set_default(const std::string& key, const std::string& text);
  /// Takes in the list "added_tokens" of a tokenizer.json.
  void merge_added_tokens(const Json& tokens);
  /// Takes in the model's control pieces, and optionally its user-defined ones.
  void merge_special_pieces(const PieceModel& model, bool with_user_defined);

 private:
  void read_older_files(const Path& folder);

  Path file_;
  Json values_;
  Json token_map_;
  Json model_config_;
  std::vector<std::string> roles_;  ///< Keys of `values_`, in the order that tokens are added in.
  std::map<int32_t, AddedToken> listed_;
};

}  // namespace bevatron
