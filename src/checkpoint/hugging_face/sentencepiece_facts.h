#pragma once

#include <string>
#include <vector>

#include "base/files.h"

namespace bevatron::hugging_face {

/// What decides how transformers must load a SentencePiece model. The library's own interface
/// does not tell the kind of a model, and its protobuf classes are not installed with it.
struct SentencePieceFacts {
  std::vector<std::string> pieces;
  bool is_bpe = false;
  bool normalizes = false;  ///< Whether it maps characters, as under NFKC.
};

SentencePieceFacts read_sentencepiece_facts(const Path& model);

}  // namespace bevatron::hugging_face
