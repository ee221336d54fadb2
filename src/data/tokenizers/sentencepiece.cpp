#include "data/tokenizers/sentencepiece.h"

#include <sentencepiece_processor.h>

#include <algorithm>

#include "base/error.h"
#include "data/tokenizers/added_tokens.h"
#include "data/tokenizers/spelling.h"

namespace bevatron {
namespace {

using Space = SentencePieceDescription::Space;

class SentencePieceTokenizer final : public Tokenizer {
 public:
  explicit SentencePieceTokenizer(const SentencePieceDescription& description)
      : added_tokens_(description.added_tokens),
        space_(description.model.adds_space ? description.space : Space::each_stretch),
        eod_(description.eod),
        bos_(description.bos),
        framing_(description.framing) {
    const PieceModel& model = description.model;
    bool loaded = processor_.LoadFromSerializedProto(model.proto).ok();
    if (space_ == Space::only_at_start) {
      loaded = loaded && bare_.LoadFromSerializedProto(proto_without_added_space(model)).ok();
    }
    require(loaded, "a SentencePiece model that was read does not load");
    keeps_spaces_ = !model.squeezes_spaces;
    for (const PieceModel::Piece& piece : model.pieces) {
      token_bytes_.push_back(bytes_of_piece(piece.text, piece.type == PieceModel::Type::byte));
    }
    for (const AddedToken& token : description.added_tokens) {
      token_bytes_.resize(std::max<size_t>(token_bytes_.size(), token.id + 1));
      token_bytes_[token.id] = bytes_of_piece(token.content, false);
    }
  }

  void encode(std::string_view text, std::vector<int32_t>& ids) const override {
    const auto on_text = [&](std::string_view stretch) {
      if (space_ == Space::unless_there && stretch.starts_with(' ')) {
        stretch.remove_prefix(1);
        if (stretch.empty()) ids.push_back(processor_.PieceToId(kSpaceMark));
      }
      const bool has_space =
          (keeps_spaces_ && stretch.starts_with(' ')) || stretch.starts_with(kSpaceMark);
      const bool is_bare =
          space_ == Space::only_at_start && (stretch.data() != text.data() || has_space);
      std::vector<int> pieces;
      if (const auto status = (is_bare ? bare_ : processor_).Encode(stretch, &pieces);
          !status.ok()) {
        fail("SentencePiece cannot encode the text: {}", status.ToString());
      }
      ids.insert(ids.end(), pieces.begin(), pieces.end());
    };
    added_tokens_.split(text, on_text, [&](int32_t id) { ids.push_back(id); });
  }

  // The library's own decoding drops a leading space and replaces an unfinished character.
  std::string decode(std::span<const int32_t> ids) const override {
    std::string text;
    for (const int32_t id : ids) {
      if (id >= 0 && id < vocab_size()) text += token_bytes_[id];
    }
    return text;
  }

  int64_t vocab_size() const override { return std::ssize(token_bytes_); }
  int32_t eod() const override { return eod_; }
  std::optional<int32_t> bos() const override { return bos_; }
  Framing framing() const override { return framing_; }
  bool finds_in_text(int32_t id) const override { return added_tokens_.contains(id); }
  bool is_added(int32_t id) const override { return id >= processor_.GetPieceSize(); }

 private:
  sentencepiece::SentencePieceProcessor processor_;
  sentencepiece::SentencePieceProcessor bare_;  ///< Adds no space. For only_at_start.
  AddedTokenFinder added_tokens_;
  Space space_;
  bool keeps_spaces_ = false;
  std::vector<std::string> token_bytes_;
  int32_t eod_;
  std::optional<int32_t> bos_;
  Framing framing_;
};

/// Megatron's SentencePieceTokenizer appends those of its markers that the model lacks.
void add_megatron_markers(SentencePieceDescription& description) {
  const PieceModel& model = description.model;
  auto next = static_cast<int32_t>(model.pieces.size());
  const auto add = [&](const std::string& text) {
    const auto piece = std::ranges::find(model.pieces, text, &PieceModel::Piece::text);
    const int32_t id =
        piece == model.pieces.end() ? next++ : static_cast<int32_t>(piece - model.pieces.begin());
    description.added_tokens.push_back({.content = text, .id = id, .special = true});
    return id;
  };
  const auto own = [&](int32_t id, const char* fallback) {
    return id >= 0 ? model.pieces[id].text : fallback;
  };
  add("<CLS>");
  add("<SEP>");
  description.eod = add("<EOD>");
  add("<MASK>");
  add(own(model.pad, "<PAD>"));
  description.bos = add(own(model.bos, "<BOS>"));
  add(own(model.eos, "<EOS>"));
}

}  // namespace

SentencePieceDescription read_sentencepiece(const Path& model_file, TokenizerKind kind) {
  SentencePieceDescription description{.model = read_piece_model(model_file)};
  const PieceModel& model = description.model;
  if (kind == TokenizerKind::marked_sentencepiece) {
    add_megatron_markers(description);
    return description;
  }
  if (model.eos < 0) {
    fail("{} has no end-of-sentence piece to end documents with; train it with an eos_id",
         model.origin);
  }
  description.eod = model.eos;
  if (model.bos >= 0) {
    description.bos = model.bos;
    if (kind != TokenizerKind::gpt_sentencepiece) description.framing.before_prompt = {model.bos};
    if (kind == TokenizerKind::llama2) description.framing.before = {model.bos};
  } else if (kind == TokenizerKind::llama2) {
    fail(
        "{} has no start piece for Llama2Tokenizer to begin documents with; use --tokenizer-type "
        "GPTSentencePieceTokenizer",
        model.origin);
  }
  if (kind == TokenizerKind::llama_sentencepiece) {
    for (const int32_t id : {model.unknown, model.bos, model.eos}) {
      if (id < 0) continue;
      description.added_tokens.push_back(
          {.content = model.pieces[id].text, .id = id, .special = true});
    }
    if (model.marks_word_starts) description.space = Space::unless_there;
  }
  return description;
}

std::unique_ptr<Tokenizer> make_sentencepiece_tokenizer(
    const SentencePieceDescription& description) {
  return std::make_unique<SentencePieceTokenizer>(description);
}

}  // namespace bevatron
