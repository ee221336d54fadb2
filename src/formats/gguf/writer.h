#pragma once

#include "formats/convert.h"

namespace bevatron::gguf {

/// Writes the model that `info` describes, with the weights of `source`, as a file for llama.cpp
/// that appears whole or not at all.
void write(const Checkpoint& source, const CheckpointInfo& info, const Path& file,
           const ConvertOptions& options, const Log& log);

}  // namespace bevatron::gguf
