#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "models/retro/config.h"
#include "models/vision/config.h"
#include "nn/rotary.h"
#include "ops/options.h"
#include "tensor/tensor.h"

namespace bevatron {

enum class PositionKind { learned, rotary, none };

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
  int64_t attention_window = 0;  ///< Mistral's; longer sequences are refused. 0 is none.

  PositionKind positions = PositionKind::learned;
  RotaryConfig rotary;
  NormOptions norm;
  Activation activation = Activation::gelu_tanh;
  bool linear_bias = true;  ///< On the attention output and both MLP matrices.
  bool qkv_bias = true;
  bool tied_output = true;
  bool qk_norm = false;  ///< Each head's query and key pass through a norm of the model's kind.

  double hidden_dropout = 0.1;
  double attention_dropout = 0.1;
  double init_std = 0.02;
  std::optional<double> embedding_dropout;  ///< Where it is not `hidden_dropout`.

  std::optional<RetroConfig> retro;
  std::optional<VisionConfig> vision;

  bool operator==(const ModelSpec&) const = default;
};

struct ModelOption {
  const char* key;   ///< In checkpoint.json, where it is null at its default.
  const char* flag;  ///< A toggle for a bool; otherwise it takes a number.
  const char* help;
  const char* megatron_arg = nullptr;  ///< Null if Megatron has no such option.
  double below = 0x1p62;               ///< A number is at least 0, and less than this.
  bool only_in_training = false;  ///< The logits do not depend on it, so weights may go without.
};

/// Calls visit(option, member pointer) for each option that stands alone: a bool, or an optional
/// number. A line here gives it its flag, its place in checkpoints, in `inspect` and in Megatron's
/// `args`, and a refusal from every export that would lose it.
void visit_model_options(const auto& visit) {
  visit(ModelOption{"qk_norm", "--qk-layernorm", "Norm each head's query and key.", "qk_layernorm"},
        &ModelSpec::qk_norm);
  visit(ModelOption{"embedding_dropout", "--embedding-dropout",
                    "Dropout after the embedding; by default --hidden-dropout.", nullptr, 1, true},
        &ModelSpec::embedding_dropout);
}

/// One of those options as a model has it.
struct SetOption {
  ModelOption option;
  std::string value;  ///< Empty for a toggle.

  /// As on a command line.
  std::string text() const { return option.flag + (value.empty() ? "" : " " + value); }
};

/// Those that are not at their default.
std::vector<SetOption> set_options(const ModelSpec& model);

struct LogicalTensor {
  std::string name;
  Shape shape;  ///< [out, in] for a matrix, one column for a vector.
};

/// The model's weights under the names that checkpoints use:
///
///     embedding.words.weight   embedding.positions.weight
///     layers.N.attention_norm.{weight,bias}
///     layers.N.attention.{query,key,value,output}.{weight,bias}
///     layers.N.attention.{query_norm,key_norm}.{weight,bias}
///     layers.N.mlp_norm.{weight,bias}
///     layers.N.mlp.{gate,up,down}.{weight,bias}
///     final_norm.{weight,bias}   output.weight
///
/// Retro adds layers.N.cross_attention_norm and layers.N.cross_attention, named as attention's are,
/// and whole layers under neighbour_encoder.layers.N.
///
/// Heads are in order, head_size rows each; query head i uses group i / (heads / kv_groups).
std::vector<LogicalTensor> logical_tensors(const ModelSpec& config);

/// The most tokens that the model may see at once.
int64_t longest_sequence(const ModelSpec& model);

int64_t parameter_count(const ModelSpec& config);

/// Whether the tensor is of a tower, a projector or Retro's parts, and the model has no such part.
bool lacks_part_of(const ModelSpec& model, std::string_view name);
/// Whether `model` has one of those parts that `other` lacks.
bool has_more_parts(const ModelSpec& model, const ModelSpec& other);

/// Whether it is a Retro model whose output depends on neighbours.
bool reads_neighbours(const ModelSpec& config);

/// Megatron's count for one sample: forward and backward, no causal discount, no recomputation.
double flops_per_sample(const ModelSpec& config, int64_t seq_length);

}  // namespace bevatron
