#pragma once

#include "base/log.h"
#include "checkpoint/checkpoint.h"
#include "formats/gguf/file.h"

namespace bevatron::gguf {

/// Adds the tokenizer, its special ids and the chat template. llama.cpp runs only the tokenizers
/// whose rules it has built in, so any other is a UsageError.
void describe_tokenizer(const CheckpointInfo& info, Metadata& metadata, const Log& log);

}  // namespace bevatron::gguf
