#pragma once

#include <string>
#include <vector>

#include "formats/megatron/arguments_reader.h"
#include "formats/megatron/arguments_writer.h"
#include "formats/megatron/command_line.h"

// A mixture of experts in Megatron's `args` and on its command line.

namespace bevatron::megatron {

/// 0 for a dense model. Experts that are not Megatron Core's are an error.
int64_t read_expert_count(const PickleFields& args);

/// Sets the mixture and its layers, if there is one. The number of layers must have been read.
void read_mixture(const PickleFields& args, const TensorEvidence& tensors, ModelSpec& model);

/// What Megatron's flags cannot say about the model's mixture. Each follows "the model has".
std::vector<std::string> unwritable_mixture(const ModelSpec& model);

// For a model with experts.
Pickled::Entries mixture_arguments(const ModelSpec& model, const ExportLayout& layout);
void add_mixture_flags(CommandLine& line, const ModelSpec& model, const ExportLayout& layout);

}  // namespace bevatron::megatron
