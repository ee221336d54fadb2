#pragma once

#include <cstdint>
#include <string_view>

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

  int64_t neighbour_length() const { return chunk_length * retrieved_chunks; }
  /// In all neighbours of a chunk.
  int64_t tokens_per_chunk() const { return neighbours * neighbour_length(); }

  bool operator==(const RetroConfig&) const = default;
};

/// Counted from 0. A model that does not reach this layer has no cross-attention and no encoder.
constexpr int64_t first_cross_attention_layer(int64_t layers) { return layers <= 15 ? 5 : 8; }

constexpr bool has_cross_attention(int64_t layer, int64_t layers) {
  const int64_t first = first_cross_attention_layer(layers);
  return layer >= first && (layer - first) % 3 == 0;
}

/// How the names of the encoder's tensors start.
inline constexpr std::string_view kEncoderLayers = "neighbour_encoder.layers.";

/// Whether a plain decoder lacks the tensor, whose name may have a prefix such as Adam's.
constexpr bool is_retro_tensor(std::string_view name) {
  return name.find(kEncoderLayers) != name.npos || name.find(".cross_attention") != name.npos;
}

}  // namespace bevatron
