#include "data/tokenizers/piece_model.h"

#include <sentencepiece_processor.h>

#include <cstring>
#include <map>

#include "base/error.h"
#include "data/tokenizer.h"

namespace bevatron {
namespace {

/// The fields of a protobuf message, by number.
class ProtoMessage {
 public:
  explicit ProtoMessage(std::string_view bytes) {
    enum WireType { varint = 0, fixed64 = 1, counted = 2 };
    while (!bytes.empty()) {
      const uint64_t tag = take_varint(bytes);
      const uint64_t type = tag & 7;
      uint64_t size = type == fixed64 ? 8 : 4;
      if (type == counted) size = take_varint(bytes);
      if (std::string_view rest = bytes; type == varint) {
        take_varint(rest);
        size = bytes.size() - rest.size();
      }
      fields_[tag >> 3].push_back(bytes.substr(0, size));
      bytes.remove_prefix(std::min<uint64_t>(size, bytes.size()));
    }
  }

  std::vector<std::string_view> all(uint64_t field) const {
    const auto found = fields_.find(field);
    return found == fields_.end() ? std::vector<std::string_view>() : found->second;
  }

  std::string_view bytes(uint64_t field) const {
    const auto found = fields_.find(field);
    return found == fields_.end() ? std::string_view() : found->second.back();
  }

  uint64_t number(uint64_t field, uint64_t fallback) const {
    std::string_view value = bytes(field);
    return value.empty() ? fallback : take_varint(value);
  }

 private:
  static uint64_t take_varint(std::string_view& bytes) {
    uint64_t value = 0;
    for (int shift = 0; shift < 64 && !bytes.empty(); shift += 7) {
      const auto byte = static_cast<uint8_t>(bytes[0]);
      bytes.remove_prefix(1);
      value |= uint64_t{byte & 0x7FU} << shift;
      if (byte < 0x80) break;
    }
    return value;
  }

  std::map<uint64_t, std::vector<std::string_view>> fields_;
};

// Field numbers here and below are those of sentencepiece_model.proto.
PieceModel::Piece read_piece(const ProtoMessage& fields) {
  constexpr uint64_t kText = 1, kScore = 2, kType = 3;
  PieceModel::Piece piece{.text = std::string(fields.bytes(kText)),
                          .type = static_cast<PieceModel::Type>(fields.number(kType, 1))};
  if (const std::string_view score = fields.bytes(kScore); score.size() == sizeof piece.score) {
    std::memcpy(&piece.score, score.data(), score.size());
  }
  return piece;
}

bool loads(sentencepiece::SentencePieceProcessor& processor, std::string_view proto) {
  try {
    return !proto.empty() && processor.LoadFromSerializedProto(proto).ok();
  } catch (const std::exception&) {  // As its trie does for a piece that begins with a zero byte.
    return false;
  }
}

}  // namespace

PieceModel read_piece_model(const Path& file) {
  constexpr uint64_t kPieces = 1, kTrainer = 2, kNormalizer = 3;
  constexpr uint64_t kModelType = 3, kBpe = 2, kSpaceAsSuffix = 24, kByteFallback = 35;
  constexpr uint64_t kCharacterMap = 2, kAddsSpace = 3, kSqueezesSpaces = 4, kEscapesSpaces = 5;

  PieceModel model{.origin = file.string(), .proto = read_file(file, kMaxTokenizerFileBytes)};
  sentencepiece::SentencePieceProcessor processor;
  if (!loads(processor, model.proto)) {
    fail(
        "{} is not a whole SentencePiece model; for a tokenizer.json use --tokenizer-type "
        "HuggingFaceTokenizer",
        model.origin);
  }
  const ProtoMessage root(model.proto);
  const ProtoMessage trainer(root.bytes(kTrainer));
  const ProtoMessage normalizer(root.bytes(kNormalizer));
  for (const std::string_view piece : root.all(kPieces)) {
    model.pieces.push_back(read_piece(ProtoMessage(piece)));
  }
  model.is_bpe = trainer.number(kModelType, 0) == kBpe;
  model.byte_fallback = trainer.number(kByteFallback, 0) != 0;
  model.normalizes = !normalizer.bytes(kCharacterMap).empty();
  model.squeezes_spaces = normalizer.number(kSqueezesSpaces, 1) != 0;
  model.adds_space = normalizer.number(kAddsSpace, 1) != 0;
  model.marks_word_starts =
      normalizer.number(kEscapesSpaces, 1) != 0 && trainer.number(kSpaceAsSuffix, 0) == 0;
  model.unknown = processor.unk_id();
  model.bos = processor.bos_id();
  model.eos = processor.eos_id();
  model.pad = processor.pad_id();
  return model;
}

std::string proto_without_added_space(const PieceModel& model) {
  // A message that is repeated is merged into the first: here, a normalizer with that one field.
  return model.proto + std::string{3 << 3 | 2, 2, 3 << 3, 0};
}

}  // namespace bevatron
