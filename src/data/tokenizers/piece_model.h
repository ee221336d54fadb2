#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/files.h"

namespace bevatron {

/// The contents of a SentencePiece model's file. The library's own interface hides most of them,
/// and its protobuf classes are not installed with it.
struct PieceModel {
  enum class Type { normal = 1, unknown, control, user_defined, unused, byte };
  struct Piece {
    std::string text;
    float score = 0;
    Type type = Type::normal;
  };

  std::string origin;  ///< Names the file in errors.
  std::string proto;
  std::vector<Piece> pieces;
  bool is_bpe = false;
  bool byte_fallback = false;
  bool normalizes = false;  ///< Whether it maps characters, as under NFKC.
  bool squeezes_spaces = true;
  bool adds_space = true;  ///< Before a text.
  bool marks_word_starts = true;
  /// These are -1 where the model has no such piece.
  int32_t unknown = -1;
  int32_t bos = -1;
  int32_t eos = -1;
  int32_t pad = -1;
};

PieceModel read_piece_model(const Path& file);

/// The file of the same model, but that it puts no space before a text.
std::string proto_without_added_space(const PieceModel& model);

}  // namespace bevatron
