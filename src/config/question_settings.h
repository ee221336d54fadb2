#pragma once

#include "config/loading.h"
#include "config/vocabulary.h"

namespace bevatron {

/// --sft-template, else the checkpoint's, else the built-in one for Retro. Nothing after a problem.
std::optional<ChatTemplate> read_question_template(const Flags& flags, const Vocabulary& vocabulary,
                                                   const CheckpointInfo* saved, Findings& findings);

}  // namespace bevatron
