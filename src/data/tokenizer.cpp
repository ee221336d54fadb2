#include "data/tokenizer.h"

#include <algorithm>
#include <charconv>
#include <limits>

#include "base/error.h"
#include "base/text.h"
#include "data/tokenizers/auto_tokenizer.h"
#include "data/tokenizers/bpe_files.h"
#include "data/tokenizers/bpe_tokenizer.h"
#include "data/tokenizers/sentencepiece.h"

namespace bevatron {
namespace {

class ByteTokenizer final : public Tokenizer {
 public:
  void encode(std::string_view text, std::vector<int32_t>& ids) const override {
    for (const char byte : text) ids.push_back(static_cast<uint8_t>(byte));
  }

  std::string decode(std::span<const int32_t> ids) const override {
    std::string text;
    for (const int32_t id : ids) {
      if (id >= 0 && id < eod()) text += static_cast<char>(id);
    }
    return text;
  }

  int64_t vocab_size() const override { return 257; }
  int32_t eod() const override { return 256; }
};

/// For text that is already ids, in decimal.
class NullTokenizer final : public Tokenizer {
 public:
  explicit NullTokenizer(int64_t text_ids) : eod_(static_cast<int32_t>(text_ids)) {
    if (text_ids < 1 || text_ids >= std::numeric_limits<int32_t>::max()) {
      fail<UsageError>("NullTokenizer needs a --vocab-size from 1 to 2^31 - 2, not {}", text_ids);
    }
  }

  void encode(std::string_view text, std::vector<int32_t>& ids) const override {
    constexpr std::string_view kBlanks = " \t\r\n";
    for (size_t at = text.find_first_not_of(kBlanks); at != text.npos;) {
      const std::string_view word = text.substr(at, text.find_first_of(kBlanks, at) - at);
      int32_t id = -1;
      const char* end = std::from_chars(word.begin(), word.end(), id).ptr;
      if (end != word.end() || id < 0 || id > eod_) {
        fail("NullTokenizer reads ids from 0 to --vocab-size {}, but the text has {}", eod_,
             excerpt(word));
      }
      ids.push_back(id);
      at = text.find_first_not_of(kBlanks, at + word.size());
    }
  }

  std::string decode(std::span<const int32_t> ids) const override {
    std::string text;
    for (const int32_t id : ids) text += fmt::format(" {}", id);
    return text;
  }

  int64_t vocab_size() const override { return int64_t{eod_} + 1; }
  int32_t eod() const override { return eod_; }

 private:
  int32_t eod_;
};

Path needed(const Path& path, std::string_view flag) {
  if (path.empty()) fail<UsageError>("this --tokenizer-type needs {}", flag);
  return path;
}

class LimitedTokenizer final : public Tokenizer {
 public:
  LimitedTokenizer(std::unique_ptr<Tokenizer> whole, int64_t limit, int32_t exempt)
      : whole_(std::move(whole)), limit_(limit), exempt_(exempt) {}

  void encode(std::string_view text, std::vector<int32_t>& ids) const override {
    const size_t first = ids.size();
    whole_->encode(text, ids);
    for (const int32_t id : std::span(ids).subspan(first)) {
      if (id < limit_ || id == exempt_) continue;
      fail(
          "the text has the token {}, but the model has no embedding for its id {}; take it out of "
          "the text, or train a row for it with --extra-vocab-size 0",
          excerpt(decode({&id, 1})), id);
    }
  }

  std::string decode(std::span<const int32_t> ids) const override { return whole_->decode(ids); }
  int64_t vocab_size() const override { return whole_->vocab_size(); }
  int32_t eod() const override { return whole_->eod(); }
  std::optional<int32_t> bos() const override { return whole_->bos(); }
  bool finds_in_text(int32_t id) const override { return whole_->finds_in_text(id); }
  Framing framing() const override { return whole_->framing(); }
  bool is_added(int32_t id) const override { return whole_->is_added(id); }

 private:
  std::unique_ptr<Tokenizer> whole_;
  int64_t limit_;
  int32_t exempt_;
};

std::unique_ptr<Tokenizer> make_whole_tokenizer(const TokenizerSpec& spec) {
  if (spec.kind == TokenizerKind::byte) return std::make_unique<ByteTokenizer>();
  if (spec.kind == TokenizerKind::null)
    return std::make_unique<NullTokenizer>(spec.null_vocab_size);
  if (spec.kind == TokenizerKind::gpt2_bpe) {
    return make_bpe_tokenizer(read_gpt2_files(needed(spec.vocab_file, "--vocab-file"),
                                              needed(spec.merge_file, "--merge-file")));
  }
  const Path model = needed(spec.model, "--tokenizer-model");
  return is_folder(spec.kind) ? read_folder_tokenizer(spec).make()
                              : make_sentencepiece_tokenizer(read_sentencepiece(model, spec.kind));
}

}  // namespace

std::optional<TokenizerKind> megatron_kind(std::string_view type) {
  constexpr std::pair<std::string_view, TokenizerKind> kTypes[] = {
      {"ByteTokenizer", TokenizerKind::byte},
      {"NullTokenizer", TokenizerKind::null},
      {"GPT2BPETokenizer", TokenizerKind::gpt2_bpe},
      {"GPTSentencePieceTokenizer", TokenizerKind::gpt_sentencepiece},
      {"Llama2Tokenizer", TokenizerKind::llama2},
      {"SentencePieceTokenizer", TokenizerKind::marked_sentencepiece},
      {"HuggingFaceTokenizer", TokenizerKind::transformers},
      {"MultimodalTokenizer", TokenizerKind::transformers},
      {"SFTTokenizer", TokenizerKind::transformers},
      {"HFTokenizer", TokenizerKind::transformers},
      {"PretrainedFromHF", TokenizerKind::transformers}};
  for (const auto& [name, kind] : kTypes) {
    if (name == type) return kind;
  }
  return std::nullopt;
}

std::unique_ptr<Tokenizer> make_tokenizer(const TokenizerSpec& spec) {
  return with_id_limit(make_whole_tokenizer(spec), spec.id_limit);
}

std::unique_ptr<Tokenizer> with_id_limit(std::unique_ptr<Tokenizer> tokenizer, int64_t limit,
                                         int32_t exempt) {
  if (limit == 0) return tokenizer;
  return std::make_unique<LimitedTokenizer>(std::move(tokenizer), limit, exempt);
}

std::vector<Path> tokenizer_files(const TokenizerSpec& spec) {
  std::vector<Path> files;
  if (spec.kind == TokenizerKind::gpt2_bpe) files = {spec.vocab_file, spec.merge_file};
  if (is_sentencepiece(spec.kind)) files = {spec.model};
  if (is_folder(spec.kind)) files = auto_tokenizer_files(spec.model);
  std::erase_if(files, [](const Path& file) {
    std::error_code ignored;
    return !std::filesystem::is_regular_file(file, ignored);
  });
  return files;
}

}  // namespace bevatron
