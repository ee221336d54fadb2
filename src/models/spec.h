#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "models/layer_set.h"
#include "models/retro/config.h"
#include "models/vision/config.h"
#include "nn/adapter_spec.h"
#include "nn/experts/options.h"
#include "nn/mixer_options.h"
#include "nn/rotary.h"
#include "ops/options.h"
#include "tensor/tensor.h"

namespace bevatron {

inline constexpr int64_t kMaxStoredLayers = 1 << 12;
inline constexpr int64_t kMaxExperts = 1 << 12;
inline constexpr int64_t kMaxLookAhead = 64;
inline constexpr std::string_view kLookAheadPrefix = "look_ahead.";

enum class PositionKind { learned, rotary, none };
/// Of a layer's norms, around each of its branches.
enum class NormPlacement { before, after, both };
/// Of attention's output matrix.
enum class OutputBias { as_mlp, present, absent };

/// Multi-token prediction: in training, depth j also predicts the token j after the next one.
struct LookAhead {
  int64_t depths = 0;
  double loss_factor = 0.1;  ///< Of the mean of the depths' losses.
  bool repeated = false;     ///< All depths are one module.
  bool detached = false;     ///< Their gradient stays out of the rest of the model.

  int64_t modules() const { return repeated && depths > 0 ? 1 : depths; }
  bool operator==(const LookAhead&) const = default;
};

/// A decoder-only transformer. Every family of models is a set of values of this struct.
struct ModelSpec {
  int64_t layers = 0;
  int64_t hidden = 0;
  int64_t ffn_hidden = 0;
  int64_t heads = 0;
  int64_t kv_groups = 0;  ///< Equal to `heads` without grouped-query attention.
  int64_t head_size = 0;
  int64_t vocab_size = 0;        ///< Real ids; padding rows are no part of the model.
  int64_t vocab_multiple = 128;  ///< Each tensor-parallel shard is padded to a multiple of this.
  int64_t max_positions = 0;
  int64_t attention_window = 0;  ///< The keys that a query sees, its own included. 0 is all.

  PositionKind positions = PositionKind::learned;
  RotaryConfig rotary;
  NormOptions norm;
  Activation activation = Activation::gelu_tanh;
  bool linear_bias = true;  ///< On both MLP matrices, and as a rule on the attention output.
  bool qkv_bias = true;
  bool tied_output = true;

  // visit_model_options in options.h says what these are.
  bool qk_norm = false;
  bool wide_qk_norm = false;
  bool gainless_qk_norm = false;
  bool decays_qk_norm = false;
  std::optional<double> attention_scale;
  std::optional<double> attention_soft_cap;
  SoftmaxKind softmax = SoftmaxKind::vanilla;
  bool attention_gate = false;
  OutputBias output_bias = OutputBias::as_mlp;
  NormPlacement norm_placement = NormPlacement::before;
  bool parallel_branches = false;
  std::optional<double> embedding_multiplier;
  std::optional<double> residual_multiplier;
  std::optional<double> logit_multiplier;
  std::optional<double> logit_soft_cap;
  std::optional<int64_t> untrained_id;

  LayerSet layers_without_window;
  LayerSet layers_without_rotary;
  /// For the layers with a window, where it is not `rotary`. It pairs the same channels.
  std::optional<RotaryConfig> window_rotary;
  LayerSet delta_net_layers;  ///< They have a gated DeltaNet in place of attention.
  DeltaNetShape delta_net;
  /// With it, `head_size` is plain_size + rotary_size, and `kv_groups` equals `heads`.
  std::optional<LatentShape> latent;
  GateLimits gate_limits;
  LayerSet expert_layers;  ///< They have the mixture in place of an MLP.
  Mixture mixture;
  LookAhead look_ahead;

  double hidden_dropout = 0.1;
  double attention_dropout = 0.1;
  double init_std = 0.02;
  std::optional<double> embedding_init_std;  ///< Where it is not `init_std`.
  std::optional<double> embedding_dropout;   ///< Where it is not `hidden_dropout`.

  std::optional<RetroConfig> retro;
  std::optional<VisionConfig> vision;
  std::optional<AdapterSpec> adapter;

  bool has_window(int64_t layer) const {
    return attention_window > 0 && !layers_without_window.contains(layer);
  }
  /// The part of a head that `rotary` is about.
  int64_t rotary_head_size() const { return latent ? latent->rotary_size : head_size; }
  bool has_experts() const { return !expert_layers.empty(); }
  /// The decoder's, and then those of look-ahead, whose layers are of its last one's kind.
  int64_t routers() const {
    return expert_layers.size() + (expert_layers.contains(layers - 1) ? look_ahead.modules() : 0);
  }
  bool has_output_bias() const {
    return output_bias == OutputBias::as_mlp ? linear_bias : output_bias == OutputBias::present;
  }

  bool operator==(const ModelSpec&) const = default;
};

struct LogicalTensor {
  std::string name;
  Shape shape;  ///< [out, in] for a matrix, one column for a vector.
};

/// The model's weights under the names that checkpoints use:
///
///     embedding.words.weight   embedding.positions.weight
///     layers.N.{attention_norm,attention_output_norm}.{weight,bias}
///     layers.N.attention.{query,key,value,gate,output}.{weight,bias}
///     layers.N.attention.{query_norm,key_norm}.{weight,bias}   layers.N.attention.sinks.weight
///     layers.N.{mlp_norm,mlp_output_norm}.{weight,bias}
///     layers.N.mlp.{gate,up,down}.{weight,bias}
///     layers.N.mlp.router.{weight,bias}   layers.N.mlp.router.expert_bias
///     layers.N.mlp.experts.E.{gate,up,down}.{weight,bias}
///     layers.N.mlp.shared.{gate,up,down}.weight   layers.N.mlp.shared_gate.weight
///     final_norm.{weight,bias}   output.weight
///
/// Latent attention has, beside its output and in place of the other projections:
///
///     layers.N.attention.{query_down,query_norm,query_up}, or without a rank the query itself
///     layers.N.attention.{key_value_down,key_value_norm,key_value_up}
///
/// Look-ahead adds look_ahead.J.{embedding_norm,state_norm,projection,final_norm}, and a whole
/// layer under look_ahead.J.layer.
///
/// Retro adds layers.N.cross_attention_norm and layers.N.cross_attention, named as attention's are,
/// and whole layers under neighbour_encoder.layers.N.
///
/// An adapter adds NAME.lora_a and NAME.lora_b beside some NAME.weight.
///
/// Heads are in order, head_size rows each; query head i uses group i / (heads / kv_groups).
std::vector<LogicalTensor> logical_tensors(const ModelSpec& config);

/// The most tokens that the model may see at once.
int64_t longest_sequence(const ModelSpec& model);

/// Whether the tensor is always in fp32, has no gradient, and counts as no parameter.
inline bool is_buffer(std::string_view name) { return name.ends_with(kExpertBiasName); }

int64_t parameter_count(const ModelSpec& config);
/// Without those of the experts that a token does not choose.
int64_t active_parameter_count(const ModelSpec& config);

/// Whether the tensor is of a tower, a projector, Retro's parts, a look-ahead module or an adapter,
/// and the model has no such part.
bool lacks_part_of(const ModelSpec& model, std::string_view name);
/// Whether `model` has one of those parts that `other` lacks.
bool has_more_parts(const ModelSpec& model, const ModelSpec& other);

/// Whether it is a Retro model whose output depends on neighbours.
bool reads_neighbours(const ModelSpec& config);

/// Megatron's count for one sample: forward and backward, no causal discount, no recomputation.
double flops_per_sample(const ModelSpec& config, int64_t seq_length);

}  // namespace bevatron
