#include "checkpoint/tokenizer_copy.h"

#include "base/error.h"
#include "checkpoint/folders.h"
#include "data/tokenizers/auto_tokenizer.h"

namespace bevatron {
namespace {

constexpr const char* kVocabName = "vocab.json";
constexpr const char* kMergesName = "merges.txt";
constexpr const char* kSentencePieceName = "tokenizer.model";

}  // namespace

TokenizerCopy TokenizerCopy::of(const TokenizerSpec& spec) {
  TokenizerCopy copy{spec.kind, spec.null_vocab_size};
  const auto add = [&](const std::string& name, const Path& source) {
    copy.files[name] = read_file(source, kMaxTokenizerFileBytes);
  };
  if (spec.kind == TokenizerKind::gpt2_bpe) {
    add(kVocabName, spec.vocab_file);
    add(kMergesName, spec.merge_file);
  } else if (is_sentencepiece(spec.kind)) {
    add(kSentencePieceName, spec.model);
  } else if (is_folder(spec.kind)) {
    for (const Path& file : tokenizer_files(spec)) add(file.lexically_relative(spec.model), file);
    if (copy.files.empty()) {
      fail("{} no longer holds the tokenizer's files; restore them", spec.model.string());
    }
  }
  return copy;
}

void TokenizerCopy::write_to(const Path& folder) const {
  for (const auto& [name, contents] : files) {
    const Path inner = Path(name).parent_path();
    if (!inner.empty()) create_folder(folder / inner);
    write_durably(folder / name, contents);
    if (!inner.empty()) sync_folder(folder / inner);
  }
  sync_folder(folder);
}

TokenizerSpec TokenizerCopy::spec_in(const Path& folder) const {
  TokenizerSpec spec{.kind = kind, .null_vocab_size = null_vocab_size};
  if (kind == TokenizerKind::gpt2_bpe) {
    spec.vocab_file = folder / kVocabName;
    spec.merge_file = folder / kMergesName;
  } else if (is_sentencepiece(kind)) {
    spec.model = folder / kSentencePieceName;
  } else if (is_folder(kind)) {
    spec.model = folder;
  }
  return spec;
}

std::optional<TokenizerSpec> find_tokenizer(const Path& folder, TokenizerKind preferred) {
  if (!holds_vocabulary(folder)) return std::nullopt;
  const bool fits = preferred == TokenizerKind::gpt2_bpe
                        ? is_present(folder / kVocabName) && is_present(folder / kMergesName)
                        : is_sentencepiece(preferred) && is_present(folder / kSentencePieceName);
  return TokenizerCopy{fits ? preferred : TokenizerKind::transformers}.spec_in(folder);
}

}  // namespace bevatron
