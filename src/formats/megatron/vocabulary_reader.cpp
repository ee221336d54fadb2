#include "formats/megatron/vocabulary_reader.h"

#include <algorithm>

#include "base/numbers.h"
#include "checkpoint/tokenizer_copy.h"
#include "formats/megatron/arguments_reader.h"

namespace bevatron::megatron {
namespace {

std::optional<TokenizerSpec> read_null_tokenizer(const PickleFields& args, int64_t rows) {
  const int64_t size = read_size(args, "vocab_size");
  // Since 0.18, which brought that setting, --vocab-size counts the end token.
  const bool counts_end = args.has("null_tokenizer_pad_id") || size == rows;
  const int64_t end = counts_end ? size - 1 : size;
  if (args.get("null_tokenizer_eod_id", end) != end) return std::nullopt;
  return TokenizerSpec{.kind = TokenizerKind::null, .null_vocab_size = end};
}

/// Copies in the checkpoint come first: `args` name paths of the machine that trained it.
std::optional<TokenizerSpec> read_tokenizer(const PickleFields& args, const Path& top,
                                            const CheckpointInfo& info) {
  const auto type = args.get<std::string>("tokenizer_type", "");
  // Our exports have that key, and those of release 0.1.0 that type.
  if (args.get("byte_tokenizer", false) || type == "ByteTokenizer")
    return TokenizerSpec{TokenizerKind::byte};
  if (type == "NullTokenizer" && args.has("vocab_size")) {
    return read_null_tokenizer(args, info.model.vocab_size);
  }
  const std::optional<TokenizerKind> known = megatron_kind(type);
  const TokenizerKind kind = known.value_or(TokenizerKind::transformers);
  if (known) {  // Other types copy like files, but give other ids.
    if (auto own = find_tokenizer(info.folder / "tokenizer", kind)) return own;
  }
  if (auto copied = find_tokenizer(top, kind)) return copied;

  std::error_code ignored;
  const auto exists = [&](const Path& file) {
    return std::filesystem::is_regular_file(file, ignored);
  };
  const Path vocab = args.get<std::string>("vocab_file", "");
  const Path merges = args.get<std::string>("merge_file", "");
  const Path model = args.get<std::string>("tokenizer_model", "");
  if (kind == TokenizerKind::gpt2_bpe && exists(vocab) && exists(merges)) {
    return TokenizerSpec{TokenizerKind::gpt2_bpe, vocab, merges};
  }
  if (is_sentencepiece(kind) && exists(model)) return TokenizerSpec{.kind = kind, .model = model};
  if (known && is_folder(kind) && !model.empty()) return find_tokenizer(model);
  return std::nullopt;
}

}  // namespace

void read_vocabulary(const PickleFields& args, const Path& top, bool trained, CheckpointInfo& info,
                     const Log& log) {
  info.tokenizer = read_tokenizer(args, top, info);
  if (args.has("orig_vocab_size") || args.has("extra_vocab_size")) return;  // Pai does not pad.
  const int64_t rows = info.model.vocab_size;
  if (is_our_export(args)) {
    info.model.vocab_size = std::min(rows, read_size(args, "true_vocab_size"));
    info.vocab_may_be_padded = args.get("vocab_may_be_padded", false);
    return;
  }
  int64_t real = args.has("vocab_size") ? read_size(args, "vocab_size") : 0;
  try {
    if (info.tokenizer) real = make_tokenizer(*info.tokenizer)->vocab_size();
  } catch (const Error& error) {
    log.warn("the tokenizer of {} cannot be used: {}", info.folder.string(), error.what());
    info.tokenizer.reset();
  }
  if (real == rows) return;
  const int64_t tp = read_size(args, "tensor_model_parallel_size", 1);
  if (!trained && round_up(real, info.model.vocab_multiple * tp) == rows) {
    info.model.vocab_size = real;
    return;
  }
  info.vocab_may_be_padded = true;
  if (real > rows) info.tokenizer.reset();
}

}  // namespace bevatron::megatron
