#pragma once

#include <cstdint>

namespace bevatron {

/// Retro's additions to a decoder: an encoder of retrieved neighbours, and cross-attention to it.
struct RetroConfig {
  int64_t chunk_length = 64;
  int64_t neighbours = 2;        ///< For each chunk.
  int64_t retrieved_chunks = 2;  ///< In a neighbour: the match and its continuation.
  int64_t encoder_layers = 2;
  double encoder_hidden_dropout = 0.1;
  double encoder_attention_dropout = 0.1;
  double attention_gate = 1;

  bool operator==(const RetroConfig&) const = default;
};

}  // namespace bevatron
