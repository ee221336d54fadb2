#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "ops/options.h"

namespace bevatron {

enum class TowerKind { internvit, clip, siglip };

/// A vision transformer: patches, a class token in front, learned positions, unmasked layers.
struct TowerConfig {
  TowerKind kind = TowerKind::clip;  ///< Names the family in files; the fields below are the maths.
  int64_t layers = 0;
  int64_t hidden = 0;
  int64_t ffn_hidden = 0;
  int64_t heads = 0;
  int64_t head_size = 0;
  int64_t tile_height = 0;  ///< In pixels. Those past the last whole patch are not seen.
  int64_t tile_width = 0;
  int64_t patch = 0;

  NormOptions norm;
  Activation activation = Activation::gelu_erf;
  bool class_token = true;
  bool patch_bias = true;
  bool qkv_bias = true;
  bool qk_norm = false;      ///< RMS-norms queries and keys over the channels of all heads.
  bool layer_scale = false;  ///< Each branch has a learned factor per channel.
  bool input_norm = false;
  bool final_norm = false;
  /// If positive, the tower's output is that of this many layers. The later ones and the final norm
  /// are kept for export, but never run or trained.
  int64_t feature_layer = 0;

  int64_t patch_rows() const { return tile_height / patch; }
  int64_t patch_cols() const { return tile_width / patch; }
  int64_t patches() const { return patch_rows() * patch_cols(); }
  int64_t patch_values() const { return 3 * patch * patch; }
  int64_t tokens() const { return patches() + (class_token ? 1 : 0); }
  int64_t used_layers() const { return feature_layer > 0 ? feature_layer : layers; }

  bool operator==(const TowerConfig&) const = default;
};

/// norm, linear, activation, linear: from the tower's features to the decoder's embeddings.
struct ProjectorConfig {
  int64_t width = 0;
  std::optional<NormOptions> norm;
  Activation activation = Activation::gelu_erf;
  bool bias = false;

  bool operator==(const ProjectorConfig&) const = default;
};

/// What turns an image's tiles into embeddings of a decoder.
struct VisionConfig {
  TowerConfig tower;
  bool drop_class_token = false;  ///< After the tower.
  bool pixel_shuffle = false;     ///< Joins each 2 x 2 patches into one feature.
  ProjectorConfig projector;

  /// A checkpoint in which a tower and a decoder were only joined has none.
  bool has_projector() const { return projector.width > 0; }
  int64_t feature_width() const { return tower.hidden * (pixel_shuffle ? 4 : 1); }
  /// Without tile tags.
  int64_t embeddings_per_tile() const {
    return pixel_shuffle ? tower.patches() / 4
                         : (drop_class_token ? tower.patches() : tower.tokens());
  }

  bool operator==(const VisionConfig&) const = default;
};

/// How the names of these parts' tensors start.
inline constexpr std::string_view kTowerPrefix = "tower.";
inline constexpr std::string_view kProjectorPrefix = "projector.";

/// The parts of a vision-language model that do not train. Its projector always does.
struct FrozenParts {
  bool tower = false;
  bool decoder = false;

  bool holds(std::string_view tensor) const {
    return tensor.starts_with(kTowerPrefix) ? tower
                                            : decoder && !tensor.starts_with(kProjectorPrefix);
  }
};

}  // namespace bevatron
