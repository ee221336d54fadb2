#pragma once

#include <map>
#include <string>

#include "data/tokenizer.h"

namespace bevatron {

/// A tokenizer's files in memory, under the names that Hugging Face gives them.
struct TokenizerCopy {
  TokenizerKind kind = TokenizerKind::byte;
  int64_t null_vocab_size = 0;
  std::map<std::string, std::string> files;

  static TokenizerCopy of(const TokenizerSpec& spec);

  /// Writes the files into an existing folder, durably.
  void write_to(const Path& folder) const;
  /// The tokenizer whose files lie in `folder`.
  TokenizerSpec spec_in(const Path& folder) const;
};

/// The tokenizer whose files lie in `folder` under Hugging Face's names, if any. It is of the
/// `preferred` kind if the folder has the files for that.
std::optional<TokenizerSpec> find_tokenizer(const Path& folder,
                                            TokenizerKind preferred = TokenizerKind::transformers);

}  // namespace bevatron
