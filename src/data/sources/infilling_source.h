#pragma once

#include "data/sources/data_source.h"
#include "data/tokenizer.h"

// Fill-in-the-middle training, as Bavarian et al. (2022) describe it and Megatron lays it out.

namespace bevatron {

struct InfillingConfig {
  double rate = 0.5;
  double suffix_first_rate = 0.5;
  std::optional<int32_t> separator;  ///< Between a document's fragments.
  double fragment_rate = 0;
  std::string spared_start;  ///< Unless empty, a text that begins with it stays whole.
  int32_t prefix = 0;
  int32_t middle = 0;
  int32_t suffix = 0;
  int32_t pad = 0;
  int32_t eod = 0;
  /// Texts are cut between characters and tokenized anew. Without one, they are cut between tokens.
  std::optional<TokenizerSpec> tokenizer;
};

/// The samples of `text` at their own length, with some documents rearranged. What becomes of a
/// sample depends only on the seed, its part and its number.
std::shared_ptr<const DataSource> with_infilling(std::shared_ptr<const DataSource> text,
                                                 InfillingConfig config);

}  // namespace bevatron
