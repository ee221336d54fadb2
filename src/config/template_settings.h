#pragma once

#include <optional>

#include "config/vocabulary.h"

namespace bevatron {

/// The template that --sft-template names, else the checkpoint's (`saved` may be null), else the
/// tokenizer's, else, if one is `needed`, the instruction format. A note says which and why.
/// Nothing where there is none, and after a problem.
std::optional<ChatTemplate> read_chat_template(const Flags& flags, const Vocabulary& vocabulary,
                                               const CheckpointInfo* saved, bool needed,
                                               Findings& findings);

}  // namespace bevatron
