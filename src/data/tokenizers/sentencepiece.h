#pragma once

#include <memory>

#include "data/tokenizer.h"

namespace bevatron {

/// A SentencePiece model, run by its own library. Its end-of-sentence id ends a document.
std::unique_ptr<Tokenizer> load_sentencepiece(const Path& model);

}  // namespace bevatron
