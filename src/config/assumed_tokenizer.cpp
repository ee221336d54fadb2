#include "config/assumed_tokenizer.h"

#include <algorithm>

namespace bevatron {
namespace {

struct KnownVocabulary {
  std::string_view flag;
  std::string_view value;  ///< Empty for any.
  std::string_view owner;
  int64_t size;
};

/// The first that matches counts.
constexpr KnownVocabulary kKnownVocabularies[] = {
    {"--tokenizer-type", "GPT2BPETokenizer", "GPT-2", 50'257},
    {"--merge-file", "", "GPT-2", 50'257},
    {"--tokenizer-type", "Llama2Tokenizer", "LLaMA 2", 32'000},
    {"--patch-tokenizer-type", "LLamaTokenizer", "LLaMA 2", 32'000},
    {"--patch-tokenizer-type", "LLama3Tokenizer", "LLaMA 3", 128'256},
    {"--patch-tokenizer-type", "Qwen2Tokenizer", "Qwen2", 151'646},
    {"--patch-tokenizer-type", "Qwen3Tokenizer", "Qwen3", 151'669},
    {"--tokenizer-prompt-format", "qwen2p0", "Qwen2", 151'646},
    {"--retro-add-retriever", "", "InstructRetro", 256'000},
};

}  // namespace

bool plans_without_tokenizer(const Flags& flags, const CheckpointInfo* saved) {
  const std::string type = flags.text("--tokenizer-type");
  if (flags.command() != Command::plan || type == "ByteTokenizer" || type == "NullTokenizer") {
    return false;
  }
  bool names_files = false;
  for (const std::string_view flag : {"--vocab-file", "--merge-file", "--tokenizer-model"}) {
    if (!flags.has(flag)) continue;
    std::error_code ignored;
    if (!std::filesystem::exists(flags.text(flag), ignored)) return true;
    names_files = true;
  }
  return !names_files && (saved == nullptr || !saved->tokenizer);
}

std::optional<TokenizerSpec> assumed_tokenizer(const Flags& flags, const CheckpointInfo* saved,
                                               Findings& findings) {
  const auto of_size = [](int64_t size) {
    return TokenizerSpec{.kind = TokenizerKind::null, .null_vocab_size = size - 1};
  };
  if (saved != nullptr) return of_size(saved->model.vocab_size);
  if (const auto size = flags.integer("--vocab-size")) return of_size(*size);
  for (const KnownVocabulary& known : kKnownVocabularies) {
    if (!flags.has(known.flag) || (!known.value.empty() && flags.text(known.flag) != known.value)) {
      continue;
    }
    findings.warn(
        "the tokenizer's files are not there, so the vocabulary is taken to be {}'s, with {} ids; "
        "--vocab-size sets another",
        known.owner, known.size);
    return of_size(known.size);
  }
  findings.missing("--vocab-size", "a plan needs it where the tokenizer's files are not there");
  return std::nullopt;
}

}  // namespace bevatron
