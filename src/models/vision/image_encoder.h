#pragma once

#include <optional>
#include <span>

#include "data/batch_source.h"
#include "models/execution.h"
#include "models/spec.h"
#include "models/vision/tower.h"

namespace bevatron {

/// The image side of a vision-language model: tower, pixel shuffle and projector. Its matrices are
/// split over the tensor-parallel ranks, but its tokens never are, since their number is up to the
/// images. Its products never take 8-bit operands.
class ImageEncoder {
 public:
  /// `config` has a vision part.
  ImageEncoder(const LayerContext& context, const ModelSpec& config,
               const ExecutionConfig& execution);
  ImageEncoder(const ImageEncoder&) = delete;
  ImageEncoder& operator=(const ImageEncoder&) = delete;

  /// `text`, the decoder's embeddings, with the tiles' in the rows that stand in for them.
  Var operator()(const Pass& pass, const Var& text, std::span<const ImageTile> tiles) const;

 private:
  Tensor upload_patches(std::span<const ImageTile> tiles) const;
  /// [tiles * embeddings per tile, feature width]
  Var features(Tape& tape, std::span<const ImageTile> tiles) const;
  Var merge(const Pass& pass, const Var& text, const Var& images,
            std::span<const ImageTile> tiles) const;

  const TensorParallel& decoder_tp_;
  LayerContext context_;
  VisionConfig config_;
  bool tower_frozen_;
  Tower tower_;
  std::optional<Norm> projector_norm_;
  Mlp projector_;
};

}  // namespace bevatron
