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

inline constexpr int64_t kMaxTokenizerFileBytes = int64_t{128} << 20;
/// tokenizer_config.json lists added tokens, of which some models have tens of thousands.
inline constexpr int64_t kMaxTokenizerSettingsBytes = int64_t{32} << 20;

/// Checkpoints store these, so what a kind does with a text never changes.
enum class TokenizerKind {
  byte,
  null,
  gpt2_bpe,
  /// Of release 0.1.0: as gpt_sentencepiece, but a prompt gets the start token.
  sentencepiece,
  /// Of release 0.1.0: a folder's tokenizer.json as it is written, whatever the class.
  hugging_face,
  /// A lone model under LLamaTokenizer: "<s>", "</s>" and "<unk>" in a text are those tokens, and
  /// no space is put before a text that begins with one.
  llama_sentencepiece,
  transformers,          ///< A folder, as AutoTokenizer loads it.
  gpt_sentencepiece,     ///< Megatron's GPTSentencePieceTokenizer.
  llama2,                ///< Megatron's Llama2Tokenizer, which begins a text with the start token.
  marked_sentencepiece,  ///< Megatron's SentencePieceTokenizer, which adds <EOD> and other markers.
};

constexpr bool is_folder(TokenizerKind kind) {
  return kind == TokenizerKind::hugging_face || kind == TokenizerKind::transformers;
}

constexpr bool is_sentencepiece(TokenizerKind kind) {
  return kind >= TokenizerKind::sentencepiece && !is_folder(kind);
}

/// The kind that gives the ids of a --tokenizer-type. Nothing for a name that is none of ours.
std::optional<TokenizerKind> megatron_kind(std::string_view type);

/// All that is needed to make a tokenizer.
struct TokenizerSpec {
  TokenizerKind kind = TokenizerKind::byte;
  Path vocab_file;  ///< gpt2_bpe
  Path merge_file;  ///< gpt2_bpe
  /// A SentencePiece model's file, or a Hugging Face folder.
  Path model;
  int64_t null_vocab_size = 0;  ///< null: ids 0 to N-1 are text, and N ends a document.
  /// Unless 0, the model has embeddings for only so many ids, and a text with another is an error.
  int64_t id_limit = 0;
};

/// The ids that go around those of a text.
struct Framing {
  std::vector<int32_t> before;  ///< These two are for a document.
  std::vector<int32_t> after;
  std::vector<int32_t> before_prompt;
};

/// The special ids that a Hugging Face model's settings name. See data/declared_ids.h.
struct DeclaredIds {
  std::optional<int32_t> bos;
  std::optional<int32_t> pad;
  std::vector<int32_t> ends;   ///< config.json's eos_token_id.
  std::vector<int32_t> stops;  ///< generation_config.json's.

  std::vector<int32_t> all_stops() const;
  bool operator==(const DeclaredIds&) const = default;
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
  /// The start token that templates write, if any.
  virtual std::optional<int32_t> bos() const { return std::nullopt; }
  /// Whether encode() gives this special token wherever a text spells it out.
  virtual bool finds_in_text(int32_t /*id*/) const { return false; }
  virtual Framing framing() const { return {}; }
  /// Whether the token was added to the vocabulary after that was trained.
  virtual bool is_added(int32_t /*id*/) const { return false; }
};

std::unique_ptr<Tokenizer> make_tokenizer(const TokenizerSpec& spec);

/// Applies a TokenizerSpec's id_limit to all ids but `exempt`.
std::unique_ptr<Tokenizer> with_id_limit(std::unique_ptr<Tokenizer> tokenizer, int64_t limit,
                                         int32_t exempt = -1);

/// The existing files that make_tokenizer(spec) depends on, for copying into a checkpoint.
std::vector<Path> tokenizer_files(const TokenizerSpec& spec);

}  // namespace bevatron
