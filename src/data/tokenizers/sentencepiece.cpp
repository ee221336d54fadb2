#include "data/tokenizers/sentencepiece.h"

#include <sentencepiece_processor.h>

#include "base/error.h"
#include "data/tokenizers/added_tokens.h"
#include "data/tokenizers/spelling.h"

namespace bevatron {
namespace {

constexpr int64_t kMaxModelBytes = int64_t{1} << 30;

class SentencePieceTokenizer final : public Tokenizer {
 public:
  SentencePieceTokenizer(const Path& model, bool as_transformers) {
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
    if (!as_transformers) return;
    std::vector<AddedToken> tokens;
    for (const int id : {processor_.unk_id(), processor_.bos_id(), processor_.eos_id()}) {
      if (id >= 0) tokens.push_back({processor_.IdToPiece(id), id});
    }
    special_tokens_ = AddedTokenFinder(std::move(tokens));
    const std::vector<std::string> pieces = processor_.EncodeAsPieces("a");
    shares_leading_space_ = !pieces.empty() && pieces[0].starts_with(kSpaceMark);
  }

  void encode(std::string_view text, std::vector<int32_t>& ids) const override {
    const auto on_text = [&](std::string_view stretch) {
      if (shares_leading_space_ && stretch.starts_with(' ')) {
        stretch.remove_prefix(1);
        if (stretch.empty()) ids.push_back(processor_.PieceToId(kSpaceMark));
      }
      std::vector<int> pieces;
      if (const auto status = processor_.Encode(stretch, &pieces); !status.ok()) {
        fail("SentencePiece cannot encode the text: {}", status.ToString());
      }
      ids.insert(ids.end(), pieces.begin(), pieces.end());
    };
    special_tokens_.split(text, on_text, [&](int32_t id) { ids.push_back(id); });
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

  bool finds_in_text(int32_t id) const override { return special_tokens_.contains(id); }

 private:
  sentencepiece::SentencePieceProcessor processor_;
  AddedTokenFinder special_tokens_{std::vector<AddedToken>()};
  /// A text's own first space stands in for the one that the model would add.
  bool shares_leading_space_ = false;
};

}  // namespace

std::unique_ptr<Tokenizer> load_sentencepiece(const Path& model, bool as_transformers) {
  return std::make_unique<SentencePieceTokenizer>(model, as_transformers);
}

}  // namespace bevatron
