#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

namespace bevatron {

enum class TokenizerKind {
  byte,
  null,
  gpt2_bpe,
  sentencepiece,
  hugging_face,
  /// SentencePiece as transformers runs it: "<s>", "</s>" and "<unk>" in a text are those tokens,
  /// and no space is put before a text that begins with one.
  llama_sentencepiece,
};

constexpr bool is_sentencepiece(TokenizerKind kind) {
  return kind == TokenizerKind::sentencepiece || kind == TokenizerKind::llama_sentencepiece;
}

/// All that is needed to make a tokenizer.
struct TokenizerSpec {
  TokenizerKind kind = TokenizerKind::byte;
  Path vocab_file;  ///< gpt2_bpe
  Path merge_file;  ///< gpt2_bpe
  /// SentencePiece: the model file. hugging_face: the folder that holds tokenizer.json.
  Path model;
  int64_t null_vocab_size = 0;  ///< null: ids 0 to N-1 are text, and N ends a document.
};

/// Text to ids and back. All methods are thread-safe.
class Tokenizer {
 public:
  virtual ~Tokenizer() = default;

  /// Appends the ids of `text`, with no start or end token.
  virtual void encode(std::string_view text, std::vector<int32_t>& ids) const = 0;
  /// The bytes that `ids` stand for, which may end inside a UTF-8 character. They are taken to
  /// continue a text, so a leading space is kept (even the one that SentencePiece-style encoding
  /// adds), and decoding in pieces gives the same bytes as decoding at once. A special token gives
  /// its spelling if it has one; an id with no token gives nothing.
  virtual std::string decode(std::span<const int32_t> ids) const = 0;

  virtual int64_t vocab_size() const = 0;
  /// The id that ends a document.
  virtual int32_t eod() const = 0;
  /// The id that the tokenizer's own library puts before a text, if any.
  virtual std::optional<int32_t> bos() const { return std::nullopt; }
  /// Whether encode() gives this special token wherever a text spells it out.
  virtual bool finds_in_text(int32_t /*id*/) const { return false; }
};

std::unique_ptr<Tokenizer> make_tokenizer(const TokenizerSpec& spec);

/// The existing files that make_tokenizer(spec) depends on, for copying into a checkpoint.
std::vector<Path> tokenizer_files(const TokenizerSpec& spec);

}  // namespace bevatron
