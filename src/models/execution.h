#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "models/vision/config.h"
#include "nn/fp8_scaling.h"
#include "nn/mixer_options.h"
#include "objectives/objective.h"
#include "tensor/dtype.h"

namespace bevatron {

/// How the layers are dealt out to the pipeline's ranks.
struct PipelineSplit {
  int chunks_per_rank = 1;         ///< More than one interleaves.
  int64_t first_stage_layers = 0;  ///< 0 gives the stage an equal share of what is left.
  int64_t last_stage_layers = 0;
  /// In place of those two: the stages share any number of layers as evenly as they can.
  bool any_depth = false;
  /// In place of all three: the layers of each stage, in the model's order. Any may have none.
  std::vector<int64_t> stage_layers;
  /// The microbatches that an interleaved rank takes through one chunk in a row; 0 for as many as
  /// there are ranks.
  int microbatch_group = 0;

  /// Whether a step's microbatches must be a multiple of the ranks.
  bool needs_full_rounds() const { return chunks_per_rank > 1 && microbatch_group == 0; }
};

struct LayerRange {
  int64_t first = 0;
  int64_t count = 0;
};

/// A stage's place in the pipeline. Stages follow each other through the ranks, chunk after chunk.
struct StagePlace {
  int rank = 0;
  int ranks = 1;
  int chunk = 0;
  int chunks = 1;

  bool is_first() const { return rank == 0 && chunk == 0; }
  bool is_last() const { return rank == ranks - 1 && chunk == chunks - 1; }
};

LayerRange layers_of_stage(int64_t layers, const PipelineSplit& split, const StagePlace& place);

enum class RecomputeMode {
  none,
  selective,  ///< Some modules of every layer.
  uniform,    ///< Every layer, keeping one input for each group of `layers`.
  block,      ///< The first `layers` layers of each chunk.
};

/// The outputs of norms and activations are not among these, since they are replayed anyway.
struct RecomputedModules {
  bool core = false;  ///< The heads of attention or of a DeltaNet.
  bool latent_expansion = false;
  bool delta_net_output = false;
  bool mlp = false;
  bool mixture = false;
  bool shared_experts = false;
};

struct Recompute {
  RecomputeMode mode = RecomputeMode::none;
  int64_t layers = 1;
  RecomputedModules modules{.core = true};

  RecomputedModules selected() const {
    return mode == RecomputeMode::selective ? modules : RecomputedModules();
  }
};

struct FrozenModel;

/// How a model is run and scored, as opposed to what it computes.
struct ExecutionConfig {
  DType dtype = DType::f32;  ///< Of weights, activations and activation gradients.
  std::optional<Fp8Config> fp8;
  bool sequence_parallel = false;
  bool overlap_tensor_parallel = false;  ///< See TensorParallel::overlaps().
  PipelineSplit pipeline;
  Recompute recompute;
  /// Each tensor-parallel rank keeps only its part of an input saved for full recomputation.
  bool partition_saved_inputs = false;
  /// The outputs of norms and activations are kept for the backward pass, rather than replayed.
  bool keep_cheap_values = false;
  /// For plans: the rows that a rank's experts get, over an even share.
  double assumed_imbalance = 1.25;
  FrozenParts frozen;
  bool recompute_tower = false;  ///< Every layer of a vision tower, whatever `recompute` says.
  std::shared_ptr<const Objective> objective = next_token_objective();
  std::shared_ptr<const FrozenModel> teacher;  ///< Null unless the objective needs one.
  /// One for all layers, or one for each.
  std::vector<ContextExchange> context_exchanges{ContextExchange::p2p};

  ContextExchange context_exchange(int64_t layer) const {
    return context_exchanges.at(context_exchanges.size() == 1 ? 0 : layer);
  }
};

}  // namespace bevatron
