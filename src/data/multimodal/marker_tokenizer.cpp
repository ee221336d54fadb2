#include "data/multimodal/marker_tokenizer.h"

#include <algorithm>

#include "data/images/image_format.h"
#include "data/tokenizers/bpe_files.h"
#include "data/tokenizers/bpe_tokenizer.h"

namespace bevatron {
namespace {

/// For tokenizers that cannot be given a token: the text between markers is encoded piece by piece.
class SplittingTokenizer final : public Tokenizer {
 public:
  explicit SplittingTokenizer(std::unique_ptr<Tokenizer> text) : text_(std::move(text)) {}

  void encode(std::string_view text, std::vector<int32_t>& ids) const override {
    for (size_t at = text.find(kImageMarker); at != text.npos; at = text.find(kImageMarker)) {
      text_->encode(text.substr(0, at), ids);
      ids.push_back(static_cast<int32_t>(text_->vocab_size()));
      text.remove_prefix(at + kImageMarker.size());
    }
    text_->encode(text, ids);
  }

  std::string decode(std::span<const int32_t> ids) const override { return text_->decode(ids); }
  int64_t vocab_size() const override { return text_->vocab_size() + 1; }
  int32_t eod() const override { return text_->eod(); }
  std::optional<int32_t> bos() const override { return text_->bos(); }
  bool finds_in_text(int32_t id) const override { return text_->finds_in_text(id); }

 private:
  std::unique_ptr<Tokenizer> text_;
};

/// As transformers' add_tokens.
int32_t add_marker(BpeDescription& description) {
  int32_t next = 0;
  for (const AddedToken& token : description.added_tokens) {
    if (token.content == kImageMarker) return token.id;
    next = std::max(next, token.id + 1);
  }
  for (const auto& [token, id] : description.vocabulary.ids) next = std::max(next, id + 1);
  description.added_tokens.push_back({std::string(kImageMarker), next});
  return next;
}

}  // namespace

MarkerTokenizer make_marker_tokenizer(const TokenizerSpec& spec) {
  if (spec.kind == TokenizerKind::hugging_face) {
    BpeDescription description = read_hugging_face_files(spec.model);
    const int32_t marker = add_marker(description);
    return {make_bpe_tokenizer(description), marker};
  }
  std::unique_ptr<Tokenizer> text = make_tokenizer(spec);
  const auto marker = static_cast<int32_t>(text->vocab_size());
  return {std::make_unique<SplittingTokenizer>(std::move(text)), marker};
}

}  // namespace bevatron
