#pragma once

#include <optional>
#include <vector>

#include "formats/foreign/foreign_tensor.h"
#include "formats/megatron/grid.h"
#include "formats/megatron/names.h"
#include "models/spec.h"

// Megatron's tensors, under the names of Megatron Core.

namespace bevatron::megatron {

/// Megatron's --transformer-impl. Transformer Engine's linear layers hold the norm before them,
/// where a local layer has a module for it, so the norms differ in name and in place.
enum class LayerKind { transformer_engine, local };

/// What one rank holds of one run of layers.
struct ModelSlice {
  StageGrid grid;
  int64_t rank = 0;  ///< Within its stage.
  int64_t first_layer = 0;
  int64_t layers = 0;
  bool has_embedding = true;
  bool has_head = true;
  int64_t padded_vocab = 0;
  LayerKind layer_kind = LayerKind::transformer_engine;
  bool grouped_experts = false;  ///< As under --moe-grouped-gemm, with other names and order.
  /// These come with the head, unless a pipeline layout has put them in an earlier run.
  std::optional<bool> has_final_norm;
  std::optional<bool> has_look_ahead;

  int64_t tp_rank() const { return rank % grid.tp; }
};

struct Parameter {
  ForeignTensor tensor;
  /// An earlier rank or stage holds the same values.
  bool duplicate = false;
};

/// In the order of Megatron's named_parameters(), by which its optimizer numbers them.
std::vector<Parameter> slice_parameters(const ModelSpec& model, const ModelSlice& slice);

/// The same under their core_name(), as the readers list what they find.
std::vector<Parameter> found_parameters(const ModelSpec& model, const ModelSlice& slice);

}  // namespace bevatron::megatron
