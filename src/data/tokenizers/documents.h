#pragma once

#include <span>
#include <string>

#include "base/json.h"
#include "data/tokenizer.h"
#include "data/tokenizers/bpe_description.h"
#include "data/tokenizers/sentencepiece.h"

// Parts of a tokenizer.json, made from other descriptions.

namespace bevatron {

/// SentencePiece stores no merges: it joins any two pieces that make a third.
enum class MergeOrder {
  by_score,  ///< As its own library does.
  by_id,     ///< As the LLaMA classes of transformers 5 do.
};

/// A tokenizer.json with only a model.
Json document_of_pieces(const PieceModel& model, MergeOrder order);

/// The list "added_tokens".
Json added_tokens_json(std::span<const AddedToken> tokens);

/// A post-processor that puts `first` and `last` around a text. Either may be null.
Json framing_json(const AddedToken* first, const AddedToken* last);
/// What a post-processor, which may be null, puts around a text.
Framing read_framing(const Json& processor);

/// The text of a tokenizer.json that gives the same ids. Empty unless the model is plain BPE.
std::string sentencepiece_as_json(const SentencePieceDescription& description);

}  // namespace bevatron
