#pragma once

#include <string>
#include <vector>

#include "formats/megatron/command_line.h"
#include "formats/torch/pickle_reader.h"
#include "formats/torch/torch_writer.h"
#include "models/spec.h"

// Multi-latent attention in Megatron's `args` and on its command line. It has rotary settings of
// its own, from which the scale of its scores also follows.

namespace bevatron::megatron {

/// Replaces what `model` has read as if its attention were ordinary.
void read_latent(const PickleFields& args, ModelSpec& model);

/// What Megatron's flags cannot say about the model's latent attention, if it has any. Each follows
/// "the model has".
std::vector<std::string> unwritable_latent(const ModelSpec& model);

/// The model without what the two functions below write. Its other settings are written as usual.
ModelSpec without_latent(ModelSpec model);

// For a model that has it.
Pickled::Entries latent_arguments(const ModelSpec& model);
void add_latent_flags(CommandLine& line, const ModelSpec& model);

}  // namespace bevatron::megatron
