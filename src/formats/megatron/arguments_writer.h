#pragma once

#include "formats/convert.h"
#include "formats/megatron/tensors.h"
#include "formats/torch/torch_writer.h"

namespace bevatron::megatron {

struct ExportLayout {
  StageGrid grid;
  int64_t pp = 1;
  int64_t padded_vocab = 0;
  DType dtype = DType::f32;
  LayerKind layer_kind = LayerKind::transformer_engine;
  bool grouped_experts = false;
};

/// The value of Megatron's --tokenizer-type. It has none for bytes, and takes their ids as they
/// are.
const char* tokenizer_type(TokenizerKind kind);

/// The value of Megatron's --transformer-impl.
const char* transformer_impl(const ModelSpec& model, const ExportLayout& layout);

/// The `args` of a checkpoint with `info`. What Megatron's flags cannot say is a UsageError.
Pickled pickle_arguments(const CheckpointInfo& info, const ExportLayout& layout);

/// Megatron's kernel takes neither the gate's limits nor an expert's bias.
bool can_fuse_swiglu(const ModelSpec& model);

/// The --mscale that gives the amplitude. It is not finite, or negative, if there is none.
double yarn_mscale(const YarnScaling& yarn);

}  // namespace bevatron::megatron
