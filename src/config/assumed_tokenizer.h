#pragma once

#include <optional>

#include "checkpoint/checkpoint.h"
#include "config/findings.h"
#include "data/tokenizer.h"

namespace bevatron {

/// Whether the command is `plan`, and the tokenizer needs files that are not there.
bool plans_without_tokenizer(const Flags& flags, const CheckpointInfo* saved);

/// A tokenizer that has nothing but a size: the checkpoint's, else --vocab-size, else the usual one
/// of the type that the flags name. Nothing after a problem.
std::optional<TokenizerSpec> assumed_tokenizer(const Flags& flags, const CheckpointInfo* saved,
                                               Findings& findings);

}  // namespace bevatron
