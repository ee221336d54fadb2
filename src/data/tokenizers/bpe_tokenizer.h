#pragma once

#include <memory>

#include "data/tokenizer.h"
#include "data/tokenizers/bpe_description.h"

namespace bevatron {

/// Hugging Face's pipeline: added tokens, normaliser, pre-tokenizer, merges.
std::unique_ptr<Tokenizer> make_bpe_tokenizer(const BpeDescription& description);

}  // namespace bevatron
