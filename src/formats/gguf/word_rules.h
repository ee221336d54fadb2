#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "data/tokenizers/bpe_description.h"

namespace bevatron::gguf {

/// llama.cpp's name for a way to cut text into words, if it has one. With `takes_whole_words`, a
/// word that is a token is not merged.
std::optional<std::string_view> name_of_word_rules(std::span<const TextStep> steps,
                                                   bool takes_whole_words);

}  // namespace bevatron::gguf
