#pragma once

#include <string_view>

#include "data/images/image_format.h"
#include "models/spec.h"

// The fixed parts behind Megatron's names for vision-language models.

namespace bevatron {

/// That of a torch.nn.LayerNorm which is given none.
inline constexpr double kTorchNormEpsilon = 1e-5;
inline constexpr int64_t kMaxPatchesPerTile = 1 << 16;

/// InternViT-6B, CLIP ViT-L/14 or SigLIP-400M as Megatron builds them, without a tile size.
TowerConfig standard_tower(TowerKind kind);

/// As --vision-model-type spells it.
std::string_view name_of(TowerKind kind);

/// One stretched tile for each image, normalised as towers of this kind expect, and plain text.
ImageFormat standard_image_format(const VisionConfig& vision);
/// Sets the mean and deviation alone.
void normalize_as_usual(TowerKind kind, ImageFormat& format);

/// A value of --language-model-type.
struct LanguageModelType {
  enum class ProjectorNorm { none, layer, as_decoder };

  std::string_view name;
  int64_t ffn_hidden = 0;
  bool qkv_bias = false;        ///< Forces one; otherwise that is up to the flags.
  int64_t projector_width = 0;  ///< 0 is that of the decoder's MLP.
  ProjectorNorm projector_norm = ProjectorNorm::none;
  bool projector_bias = false;  ///< Its norm then has PyTorch's default epsilon too.

  void apply_to(ModelSpec& decoder) const;
  ProjectorConfig projector(const ModelSpec& decoder) const;
};

const LanguageModelType& language_model_type(std::string_view name);

/// LLaVA's projector or, after a pixel shuffle, InternVL's. `model` has a vision part.
ProjectorConfig plain_projector(const ModelSpec& model);

}  // namespace bevatron
