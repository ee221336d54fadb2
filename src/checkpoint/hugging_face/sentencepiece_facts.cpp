#include "checkpoint/hugging_face/sentencepiece_facts.h"

#include "checkpoint/tokenizer_copy.h"
#include "checkpoint/torch/byte_cursor.h"

namespace bevatron::hugging_face {
namespace {

uint64_t read_varint(ByteCursor& in) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    const auto byte = in.read<uint8_t>();
    value |= uint64_t{byte & 0x7FU} << shift;
    if (byte < 0x80) break;
  }
  return value;
}

/// The encoded values of one field of a protobuf message.
std::vector<std::string_view> values_of(std::string_view message, uint64_t field) {
  enum WireType { varint = 0, fixed64 = 1, counted = 2 };
  std::vector<std::string_view> values;
  ByteCursor in(message, "the SentencePiece model");
  while (!in.rest().empty()) {
    const uint64_t tag = read_varint(in);
    std::string_view value = in.rest();
    switch (tag & 7) {
      case varint:
        read_varint(in);
        value.remove_suffix(in.rest().size());
        break;
      case counted: value = in.take(read_varint(in)); break;
      case fixed64: value = in.take(8); break;
      default: value = in.take(4);
    }
    if (tag >> 3 == field) values.push_back(value);
  }
  return values;
}

std::string_view value_of(std::string_view message, uint64_t field) {
  const std::vector<std::string_view> values = values_of(message, field);
  return values.empty() ? std::string_view() : values.back();
}

}  // namespace

SentencePieceFacts read_sentencepiece_facts(const Path& model) {
  // Numbers from sentencepiece_model.proto.
  constexpr uint64_t kPieces = 1, kPieceText = 1;
  constexpr uint64_t kTrainerSpec = 2, kModelType = 3;
  constexpr uint64_t kNormalizerSpec = 3, kCharacterMap = 2;
  constexpr std::string_view kBpe = "\x02";

  const std::string proto = read_file(model, kMaxTokenizerFileBytes);
  SentencePieceFacts facts{
      .is_bpe = value_of(value_of(proto, kTrainerSpec), kModelType) == kBpe,
      .normalizes = !value_of(value_of(proto, kNormalizerSpec), kCharacterMap).empty()};
  for (const std::string_view piece : values_of(proto, kPieces)) {
    facts.pieces.emplace_back(value_of(piece, kPieceText));
  }
  return facts;
}

}  // namespace bevatron::hugging_face
