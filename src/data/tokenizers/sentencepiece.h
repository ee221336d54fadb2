#pragma once

#include <memory>

#include "data/tokenizer.h"
#include "data/tokenizers/bpe_description.h"
#include "data/tokenizers/piece_model.h"

namespace bevatron {

/// A SentencePiece model, run by its own library on each stretch of text between added tokens.
struct SentencePieceDescription {
  /// Where a model that adds a space before a text adds it.
  enum class Space {
    each_stretch,
    unless_there,   ///< Before each stretch that does not begin with one.
    only_at_start,  ///< The same, for the stretch that begins the text only.
  };

  PieceModel model;
  std::vector<AddedToken> added_tokens;
  Space space = Space::each_stretch;
  int32_t eod = 0;
  std::optional<int32_t> bos;
  Framing framing;
};

/// `kind` is one for which is_sentencepiece holds.
SentencePieceDescription read_sentencepiece(const Path& model, TokenizerKind kind);

std::unique_ptr<Tokenizer> make_sentencepiece_tokenizer(
    const SentencePieceDescription& description);

}  // namespace bevatron
