#pragma once

#include "data/tokenizer.h"

namespace bevatron {

/// The one token that stands for `text`, if the vocabulary has such. It may read all of that.
std::optional<int32_t> find_token(const Tokenizer& tokenizer, std::string_view text);

}  // namespace bevatron
