#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "formats/foreign/foreign_tensor.h"
#include "models/spec.h"

// Megatron's tensors, under the names of Megatron Core.

namespace bevatron::megatron {

inline constexpr std::string_view kLayerPrefix = "decoder.layers.";
/// Retro's encoder lies within the first layer that has cross-attention.
inline constexpr std::string_view kEncoderPrefix = "cross_attention.encoder.layers.";
inline constexpr std::string_view kEmbeddingName = "embedding.word_embeddings.weight";
inline constexpr std::string_view kOutputName = "output_layer.weight";

/// "mp_rank_01", or "mp_rank_01_002" where there are several pipeline stages.
std::string rank_folder_name(int64_t tp_rank, int64_t stage, bool staged);

/// Megatron's --transformer-impl. Transformer Engine's linear layers hold the norm before them,
/// where a local layer has a module for it, so the norms differ in name and in place.
enum class LayerKind { transformer_engine, local };

/// What one tensor-parallel rank holds of one run of layers.
struct ModelSlice {
  int64_t tp = 1;
  int64_t tp_rank = 0;
  int64_t first_layer = 0;
  int64_t layers = 0;
  bool has_embedding = true;
  bool has_head = true;
  int64_t padded_vocab = 0;
  LayerKind layer_kind = LayerKind::transformer_engine;
};

struct Parameter {
  ForeignTensor tensor;
  /// Another rank holds the same values: it is not split over TP, or is the tied output's copy.
  bool duplicate = false;
};

/// In the order of Megatron's named_parameters(), by which its optimizer numbers them.
std::vector<Parameter> slice_parameters(const ModelSpec& model, const ModelSlice& slice);

/// Transformer Engine's name for a key of a legacy, Transformer Engine or local model, with nested
/// dicts joined by dots. Keys that are not known stay as they are.
std::string core_name(std::string_view key);

/// Whether the key is that of something other than a parameter, which nothing is lost without.
bool is_buffer(std::string_view key);

}  // namespace bevatron::megatron
