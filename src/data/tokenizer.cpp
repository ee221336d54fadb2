#include "data/tokenizer.h"

#include <algorithm>
#include <charconv>
#include <limits>

#include "base/error.h"
#include "base/text.h"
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

}  // namespace

std::unique_ptr<Tokenizer> make_tokenizer(const TokenizerSpec& spec) {
  switch (spec.kind) {
    case TokenizerKind::byte: return std::make_unique<ByteTokenizer>();
    case TokenizerKind::null: return std::make_unique<NullTokenizer>(spec.null_vocab_size);
    case TokenizerKind::gpt2_bpe:
      return make_bpe_tokenizer(read_gpt2_files(needed(spec.vocab_file, "--vocab-file"),
                                                needed(spec.merge_file, "--merge-file")));
    case TokenizerKind::sentencepiece:
    case TokenizerKind::llama_sentencepiece:
      return load_sentencepiece(needed(spec.model, "--tokenizer-model"),
                                spec.kind == TokenizerKind::llama_sentencepiece);
    case TokenizerKind::hugging_face: break;
  }
  return make_bpe_tokenizer(read_hugging_face_files(needed(spec.model, "--tokenizer-model")));
}

std::vector<Path> tokenizer_files(const TokenizerSpec& spec) {
  std::vector<Path> files;
  if (spec.kind == TokenizerKind::gpt2_bpe) files = {spec.vocab_file, spec.merge_file};
  if (is_sentencepiece(spec.kind)) files = {spec.model};
  if (spec.kind == TokenizerKind::hugging_face) files = hugging_face_files(spec.model);
  std::erase_if(files, [](const Path& file) {
    std::error_code ignored;
    return !std::filesystem::is_regular_file(file, ignored);
  });
  return files;
}

}  // namespace bevatron
