#include "data/tokenizers/sentencepiece.h"

#include <sentencepiece_processor.h>

#include "base/error.h"
#include "data/tokenizers/spelling.h"

namespace bevatron {
namespace {

constexpr int64_t kMaxModelBytes = int64_t{1} << 30;

class SentencePieceTokenizer final : public Tokenizer {
 public:
  explicit SentencePieceTokenizer(const Path& model) {
    const std::string bytes = read_file(model, kMaxModelBytes);
    if (bytes.empty() || !processor_.LoadFromSerializedProto(bytes).ok()) {
      fail(
          "--tokenizer-model {} is not a whole SentencePiece model; for a tokenizer.json use "
          "--tokenizer-type HuggingFaceTokenizer",
          model.string());
    }
    if (processor_.eos_id() < 0) {
      fail(
          "--tokenizer-model {} has no end-of-sentence piece to end documents with; train it "
          "with an eos_id",
          model.string());
    }
  }

  void encode(std::string_view text, std::vector<int32_t>& ids) const override {
    std::vector<int> pieces;
    if (const auto status = processor_.Encode(text, &pieces); !status.ok()) {
      fail("SentencePiece cannot encode the text: {}", status.ToString());
    }
    ids.insert(ids.end(), pieces.begin(), pieces.end());
  }

  // The library's own decoding drops a leading space and replaces an unfinished character.
  std::string decode(std::span<const int32_t> ids) const override {
    std::string text;
    for (const int32_t id : ids) {
      if (id < 0 || id >= vocab_size()) continue;
      text += bytes_of_piece(processor_.IdToPiece(id), processor_.IsByte(id));
    }
    return text;
  }

  int64_t vocab_size() const override { return processor_.GetPieceSize(); }
  int32_t eod() const override { return processor_.eos_id(); }

  std::optional<int32_t> bos() const override {
    if (processor_.bos_id() < 0) return std::nullopt;
    return processor_.bos_id();
  }

 private:
  sentencepiece::SentencePieceProcessor processor_;
};

}  // namespace

std::unique_ptr<Tokenizer> load_sentencepiece(const Path& model) {
  return std::make_unique<SentencePieceTokenizer>(model);
}

}  // namespace bevatron
