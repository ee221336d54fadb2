#pragma once

#include <memory>

#include "data/tokenizer.h"

namespace bevatron {

/// A SentencePiece model, run by its own library. Its end-of-sentence id ends a document.
/// `as_transformers` cuts a text at its special tokens, and encodes each stretch alone.
std::unique_ptr<Tokenizer> load_sentencepiece(const Path& model, bool as_transformers);

}  // namespace bevatron
