#pragma once

#include "checkpoint/checkpoint.h"
#include "formats/torch/pickle_reader.h"

namespace bevatron::megatron {

/// Finds the tokenizer, and decides about the rows that pad the vocabulary. They are part of
/// Megatron's softmax, so they stay in a model that it trained. `top` holds the tracker.
void read_vocabulary(const PickleFields& args, const Path& top, bool trained, CheckpointInfo& info,
                     const Log& log);

}  // namespace bevatron::megatron
