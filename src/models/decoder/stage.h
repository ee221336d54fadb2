#pragma once

#include <deque>
#include <map>
#include <optional>
#include <span>

#include "models/decoder/block.h"
#include "models/decoder/look_ahead.h"
#include "models/decoder/own_tokens.h"
#include "models/execution.h"
#include "models/retro/chunked_cross_attention.h"
#include "models/stage.h"
#include "models/vision/image_encoder.h"
#include "nn/embedding.h"
#include "nn/output_layer.h"
#include "nn/rotary.h"

namespace bevatron {

/// What comes with the tokens of one pass of generation.
struct Attachments {
  std::span<const ImageTile> tiles;
  RetroReading* reading = nullptr;  ///< For a model that reads neighbours.
};

/// A run of a decoder's layers, after the embedding if it is the first and before the output layer
/// if it is the last. Constructing it declares its parameters.
class DecoderStage final : public Stage {
 public:
  DecoderStage(const LayerContext& context, const ModelSpec& config,
               const ExecutionConfig& execution, const StagePlace& place);

  std::vector<ModelPart> parts(bool training) const override;
  std::vector<Var> forward(const StageRun& run, std::vector<Var> inputs) override;

  /// For a model of one stage: the last block's output for the tokens of the cache's pass, which
  /// join the cache.
  Tensor read(std::span<const int32_t> tokens, KvCache& cache, const Attachments& attachments = {});
  /// The fp32 logits [rows, vocabulary] that follow such states.
  Tensor logits_of(const Tensor& states) const;
  /// For a whole model on one rank, the logits [tokens, vocabulary] that follow each token of
  /// `batch`, without dropout.
  Tensor logits(const Microbatch& batch);

 private:
  Param& declare_vocabulary(const char* name, Tie tie) const;
  /// `words` is null unless this is also the first stage.
  void declare_output(Param* words);
  EmbeddingConfig embedding_config() const;
  Pass begin_pass(Tape& tape, const OwnTokens& own, KvCache* cache = nullptr);
  /// The last block's output, for a model of one stage. The pointers are optional.
  Tensor infer(const Microbatch& batch, KvCache* cache, RetroReading* reading);
  Var embed(const Pass& pass, const OwnTokens& own) const;
  /// `retro` is null where there are no neighbours to attend to.
  Var run_blocks(const Pass& pass, RetroPass* retro, Var x, size_t first, size_t end) const;
  /// layers(pass, x), of which only `x` is kept for the backward pass.
  Var recomputing(const Pass& pass, const Var& x,
                  std::function<Var(const Pass&, const Var&)> layers) const;
  void add_losses(const StageRun& run, const Pass& pass, const Microbatch& own,
                  const Var& states) const;
  /// How many blocks from `block` on are recomputed together; 0 if it keeps its activations.
  size_t recomputed_from(size_t block) const;
  /// The end of the blocks that run as one part with `block`, which starts it.
  size_t part_end(size_t block, bool training) const;

  const LayerContext& context_;
  ModelSpec config_;
  ExecutionConfig execution_;
  std::optional<RotaryTable> rotary_;
  std::optional<RotaryTable> window_rotary_;
  std::optional<Embedding> embedding_;
  std::optional<ImageEncoder> images_;
  std::deque<DecoderBlock> blocks_;
  std::map<size_t, ChunkedCrossAttention> cross_attention_;  ///< By block.
  std::optional<Norm> final_norm_;
  std::optional<OutputLayer> output_;
  std::optional<Embedding> look_ahead_embedding_;
  std::optional<LookAheadModules> look_ahead_;
  ParamRange embedding_params_;
  ParamRange image_params_;
  std::vector<ParamRange> block_params_;
  ParamRange output_params_;
};

}  // namespace bevatron
