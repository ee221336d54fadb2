#pragma once

#include "base/files.h"
#include "base/json.h"
#include "data/tokenizers/bpe_description.h"

namespace bevatron {

/// How GPT-2 cuts a text into words.
inline constexpr const char* kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

/// GPT-2's vocab.json and merges.txt. As in Megatron, <|endoftext|> ends documents, but is ordinary
/// text where it is written out.
BpeDescription read_gpt2_files(const Path& vocab_file, const Path& merge_file);

/// The same two files, with no rules.
BpeVocabulary read_vocabulary_files(const Path& vocab_file, const Path& merge_file);

/// A tokenizer.json, with no origin, end token or framing. What would give other ids than Hugging
/// Face's is refused by name.
BpeDescription describe_tokenizer_json(const Json& root);
/// Refuses a "model" of such a file unless it is BPE.
void check_model_type(const Json& model);
AddedToken read_added_token(const Json& token, int32_t id);

/// A folder, as TokenizerKind::hugging_face reads it.
BpeDescription read_hugging_face_files(const Path& folder);

}  // namespace bevatron
