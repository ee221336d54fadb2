#pragma once

#include "checkpoint/checkpoint.h"
#include "comm/communicator.h"

// Ranks compare their flags as they join. These compare what the flags' files hold.

namespace bevatron {

/// Fails on every rank unless all have the facts of rank 0. Collective.
void expect_same_inputs(Communicator& world, const std::vector<DataFact>& facts);

/// Of all that may come from a checkpoint's description instead of flags.
std::vector<DataFact> model_facts(const GptConfig& model, const TokenizerSpec& tokenizer,
                                  const std::optional<ImageFormat>& image_format,
                                  const std::vector<Path>& candidates);

}  // namespace bevatron
