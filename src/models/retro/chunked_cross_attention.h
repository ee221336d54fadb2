#pragma once

#include <memory>
#include <optional>

#include "models/retro/neighbour_encoder.h"
#include "models/retro/reading.h"
#include "nn/row_selection.h"

namespace bevatron {

/// What the cross-attention layers share in one forward pass.
struct RetroPass {
  /// Null where no neighbour reaches any token, which at gate 0 is always.
  /// `reading` is null except in generation.
  static std::shared_ptr<RetroPass> begin(Backend& backend, const ModelSpec& config,
                                          const Pass& pass, const Microbatch& batch,
                                          RetroReading* reading);

  ChunkPlan plan;
  RowSelection readers;
  Tensor reader_keys;
  Tensor reader_offsets;
  Tensor encoded_offsets;
  Tensor gate;  ///< fp32 [hidden]
  /// Set by the first layer. Its gradient slot is the pass's own, so that it collects from every
  /// layer whichever of them are recomputed.
  Var encoded;
  RetroReading* reading = nullptr;
};

/// Retro's branch between a layer's attention and its MLP: x + gate * attention(norm(x), encoded
/// neighbours), for the tokens that some neighbours reach.
class ChunkedCrossAttention {
 public:
  /// The model's first one holds the encoder, which reads through `embedding`.
  ChunkedCrossAttention(const LayerContext& context, const ModelSpec& config, int64_t layer,
                        const Embedding& embedding, bool recompute_attention);

  Var operator()(const Pass& pass, RetroPass& retro, const Var& x) const;

 private:
  void encode(const Pass& pass, RetroPass& retro, const Var& states) const;
  Var keys_and_values(const Pass& pass, const RetroPass& retro) const;
  Var add_gated(const Pass& pass, const Tensor& gate, const Var& branch, const Var& residual) const;

  Backend& backend_;
  int64_t tokens_per_chunk_;
  Norm norm_;
  std::optional<NeighbourEncoder> encoder_;
  CrossAttention attention_;
};

}  // namespace bevatron
