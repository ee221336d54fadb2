#include "data/multimodal/markers.h"

#include <algorithm>
#include <charconv>
#include <numeric>

#include "base/error.h"
#include "data/images/image_format.h"
#include "data/tokenizers/auto_tokenizer.h"

namespace bevatron {
namespace {

/// Turns each "<image-N>" into a plain marker, and adds its image to `picked`.
void resolve_numbered(std::string& text, size_t image_count, std::vector<size_t>& picked) {
  constexpr std::string_view kOpening = "<image-";
  for (size_t at = text.find(kOpening); at != text.npos; at = text.find(kOpening, at + 1)) {
    size_t number = 0;
    const auto [end, error] =
        std::from_chars(text.data() + at + kOpening.size(), text.data() + text.size(), number);
    if (error != std::errc() || *end != '>') continue;
    if (number < 1 || number > image_count) {
      fail("<image-{}> picks none of the {} images, which count from 1", number, image_count);
    }
    picked.push_back(number - 1);
    text.replace(at, end + 1 - text.data() - at, kImageMarker);
  }
}

size_t count_markers(std::string_view text) {
  size_t count = 0;
  for (size_t at = text.find(kImageMarker); at != text.npos; at = text.find(kImageMarker, at + 1)) {
    ++count;
  }
  return count;
}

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

std::vector<size_t> place_images(Conversation& conversation, size_t image_count) {
  std::vector<size_t> shown;
  size_t markers = 0;
  for (ChatTurn& turn : conversation) {
    if (turn.role == Role::user) {
      resolve_numbered(turn.content, image_count, shown);
      markers += count_markers(turn.content);
    } else if (count_markers(turn.content) > 0) {
      fail("{} stands in a turn that is not the user's", kImageMarker);
    }
  }
  if (shown.empty()) {
    shown.resize(image_count);
    std::iota(shown.begin(), shown.end(), 0);
  }
  if (shown.size() == 1 && markers > 1) shown.resize(markers, size_t{shown[0]});
  if (markers > shown.size()) {
    fail("the text has {} {} markers for {} images", markers, kImageMarker, shown.size());
  }
  if (markers < shown.size()) {
    const auto first = std::ranges::find(conversation, Role::user, &ChatTurn::role);
    if (first == conversation.end()) fail("there is no user's turn to hold the image");
    first->content.insert(0, "\n");
    for (; markers < shown.size(); ++markers) first->content.insert(0, kImageMarker);
  }
  return shown;
}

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
