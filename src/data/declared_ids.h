#pragma once

#include "data/tokenizer.h"

namespace bevatron {

/// What config.json and generation_config.json say, where the folder has them.
DeclaredIds read_declared_ids(const Path& folder);

/// Whether transformers reads a generation_config.json of this text. It passes over any other.
bool is_generation_config(std::string_view text);

/// The ids of a model that is run with a tokenizer: those of the tokenizer's own folder, and the
/// model's unless they are of another vocabulary. `model_spec` is the tokenizer that it came with;
/// a model that came with none keeps its ids under NullTokenizer.
DeclaredIds declared_ids_with(const DeclaredIds& model,
                              const std::optional<TokenizerSpec>& model_spec,
                              const TokenizerSpec& spec, const Tokenizer& tokenizer);

}  // namespace bevatron
