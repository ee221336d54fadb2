#pragma once

#include <vector>

#include "base/files.h"
#include "data/tokenizers/bpe_description.h"

namespace bevatron {

/// GPT-2's vocab.json and merges.txt. As in Megatron, <|endoftext|> ends documents, but is ordinary
/// text where it is written out.
BpeDescription read_gpt2_files(const Path& vocab_file, const Path& merge_file);

/// `model` is a tokenizer.json or its folder. What would give other ids than Hugging Face's is
/// refused by name.
BpeDescription read_hugging_face_files(const Path& model);
/// The files that the above consults, present or not, with tokenizer.json first.
std::vector<Path> hugging_face_files(const Path& model);

}  // namespace bevatron
