#pragma once

#include <deque>

#include "models/decoder/block.h"
#include "models/retro/chunks.h"
#include "nn/cross_attention.h"
#include "nn/embedding.h"

namespace bevatron {

/// A decoder's attention settings, as its cross-attention takes them.
AttentionConfig cross_attention_config(const ModelSpec& config, bool recompute_attention);

/// Bidirectional layers over each neighbour by itself. The first also attends to the chunk that
/// the neighbour was found for. There is no rotation and no final norm.
class NeighbourEncoder {
 public:
  /// It shares `embedding` with the decoder that `config` describes.
  NeighbourEncoder(const LayerContext& context, const ModelSpec& config, const Embedding& embedding,
                   bool recompute_attention);

  /// From the decoder's states of the plan's chunks, [chunks * chunk length, hidden], to
  /// [chunks * neighbours * neighbour length, hidden].
  Var operator()(const Pass& decoder, const ChunkPlan& plan, const Var& chunk_states) const;

 private:
  Backend& backend_;
  RetroConfig retro_;
  const Embedding& embedding_;
  std::deque<DecoderBlock> blocks_;
  Norm cross_attention_norm_;
  CrossAttention cross_attention_;
};

/// The offsets of `count` segments of one length, on the device.
Tensor even_offsets(Backend& backend, int64_t count, int64_t length);

}  // namespace bevatron
