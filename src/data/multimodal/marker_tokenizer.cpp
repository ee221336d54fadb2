#include "data/multimodal/marker_tokenizer.h"

#include <algorithm>

#include "data/images/image_format.h"
#include "data/tokenizers/auto_tokenizer.h"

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

int32_t ids_before_additions(const BpeDescription& description) {
  int32_t count = 0;
  for (const auto& [token, id] : description.vocabulary.ids) count = std::max(count, id + 1);
  return count;
}

int32_t ids_before_additions(const SentencePieceDescription& description) {
  return static_cast<int32_t>(description.model.pieces.size());
}

/// As transformers' add_tokens.
template <class Description>
int32_t add_marker(Description& description) {
  int32_t next = ids_before_additions(description);
  for (AddedToken& token : description.added_tokens) {
    if (token.content == kImageMarker) {
      token.is_sought = true;
      return token.id;
    }
    next = std::max(next, token.id + 1);
  }
  description.added_tokens.push_back({std::string(kImageMarker), next});
  return next;
}

}  // namespace

MarkerTokenizer make_marker_tokenizer(const TokenizerSpec& spec) {
  if (is_folder(spec.kind)) {
    AutoTokenizer folder = read_folder_tokenizer(spec);
    const int32_t marker =
        std::visit([](auto& description) { return add_marker(description); }, folder.description);
    return {with_id_limit(folder.make(), spec.id_limit, marker), marker};
  }
  std::unique_ptr<Tokenizer> text = make_tokenizer(spec);
  const auto marker = static_cast<int32_t>(text->vocab_size());
  return {std::make_unique<SplittingTokenizer>(std::move(text)), marker};
}

}  // namespace bevatron
