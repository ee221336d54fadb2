#pragma once

#include "data/tokenizer.h"

namespace bevatron {

/// What config.json and generation_config.json say, where the folder has them.
DeclaredIds read_declared_ids(const Path& folder);

/// The ids of a model that is run with a tokenizer: those of the tokenizer's own folder, and the
/// model's unless none of its ends is the tokenizer's, so that they are of another vocabulary.
DeclaredIds declared_ids_with(const DeclaredIds& model, const TokenizerSpec& spec,
                              const Tokenizer& tokenizer);

}  // namespace bevatron
