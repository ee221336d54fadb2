#pragma once

#include "data/tokenizer.h"

namespace bevatron {

/// A tokenizer for which "<image>" is one token.
struct MarkerTokenizer {
  std::unique_ptr<Tokenizer> tokenizer;
  /// The tokenizer's own id for it, or else one past its last. It never reaches a model.
  int32_t marker = 0;
};

MarkerTokenizer make_marker_tokenizer(const TokenizerSpec& spec);

}  // namespace bevatron
