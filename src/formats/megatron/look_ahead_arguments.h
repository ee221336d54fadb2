#pragma once

#include "formats/megatron/command_line.h"
#include "formats/torch/pickle_reader.h"
#include "formats/torch/torch_writer.h"
#include "models/spec.h"

// Multi-token prediction in Megatron's `args` and on its command line.

namespace bevatron::megatron {

LookAhead read_look_ahead(const PickleFields& args);

// For a model that has it.
Pickled::Entries look_ahead_arguments(const LookAhead& look_ahead);
void add_look_ahead_flags(CommandLine& line, const LookAhead& look_ahead);

}  // namespace bevatron::megatron
