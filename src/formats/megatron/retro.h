#pragma once

#include <optional>

#include "formats/foreign/importer.h"
#include "formats/torch/pickle_reader.h"
#include "formats/torch/torch_writer.h"

// What Megatron's Retro models add to its checkpoints.

namespace bevatron::megatron {

/// Nothing for a plain decoder. `tensors` have the names of core_name().
std::optional<RetroConfig> read_retro(const PickleFields& args, const FoundTensors& tensors,
                                      int64_t layers);

void add_retro_doubts(const PickleFields& args, std::vector<Doubt>& doubts);

Pickled::Entries retro_arguments(const RetroConfig& retro);

/// A legacy layer's post_attention_norm feeds its MLP, unless the layer has cross-attention. This
/// gives a key of `dict` the name that leaves no doubt.
std::string with_cross_attention_norm_named(std::string_view key, const PickleValue& dict);

/// The nested dicts of a legacy model, the only kind that has the gate, from tensors under the
/// names of slice_parameters().
Pickled legacy_model(const std::vector<std::pair<std::string, Pickled>>& tensors);

}  // namespace bevatron::megatron
