#include "checkpoint/tokenizer_copy.h"

#include "checkpoint/folders.h"
#include "checkpoint/json_fields.h"

namespace bevatron {
namespace {

constexpr const char* kVocabName = "vocab.json";
constexpr const char* kMergesName = "merges.txt";
constexpr const char* kSentencePieceName = "tokenizer.model";
constexpr const char* kTokenizerJsonName = "tokenizer.json";

/// Other byte-level tokenizers, such as Qwen2's, have the same two files but other rules.
bool splits_text_as_gpt2(const Path& folder) {
  const Path config = folder / "tokenizer_config.json";
  return !is_present(config) ||
         JsonField::read(config).get<std::string>("tokenizer_class", "GPT2").starts_with("GPT2");
}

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
  } else if (spec.kind == TokenizerKind::hugging_face) {
    const bool names_file = std::filesystem::is_regular_file(spec.model);
    const Path folder = names_file ? spec.model.parent_path() : spec.model;
    const Path main = names_file ? spec.model : folder / kTokenizerJsonName;
    add(kTokenizerJsonName, main);
    for (const Path& file : tokenizer_files(spec)) {
      if (file != main) add(file.filename(), file);
    }
    // These mean nothing to us, but transformers needs them after an export.
    for (const char* name : {"added_tokens.json", "chat_template.jinja", "generation_config.json",
                             kSentencePieceName}) {
      if (is_present(folder / name)) add(name, folder / name);
    }
  }
  return copy;
}

void TokenizerCopy::write_to(const Path& folder) const {
  for (const auto& [name, contents] : files) write_durably(folder / name, contents);
  sync_folder(folder);
}

TokenizerSpec TokenizerCopy::spec_in(const Path& folder) const {
  TokenizerSpec spec{.kind = kind, .null_vocab_size = null_vocab_size};
  if (kind == TokenizerKind::gpt2_bpe) {
    spec.vocab_file = folder / kVocabName;
    spec.merge_file = folder / kMergesName;
  } else if (is_sentencepiece(kind)) {
    spec.model = folder / kSentencePieceName;
  } else if (kind == TokenizerKind::hugging_face) {
    spec.model = folder;
  }
  return spec;
}

std::optional<TokenizerSpec> find_tokenizer(const Path& folder) {
  const auto spec = [&](TokenizerKind kind) { return TokenizerCopy{kind}.spec_in(folder); };
  if (is_present(folder / kTokenizerJsonName)) return spec(TokenizerKind::hugging_face);
  if (is_present(folder / kSentencePieceName)) return spec(TokenizerKind::sentencepiece);
  if (is_present(folder / kVocabName) && is_present(folder / kMergesName) &&
      splits_text_as_gpt2(folder)) {
    return spec(TokenizerKind::gpt2_bpe);
  }
  return std::nullopt;
}

}  // namespace bevatron
