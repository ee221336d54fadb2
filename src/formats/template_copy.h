#pragma once

#include <optional>

#include "data/chat/chat_template.h"

// The formats of other trainers have no place for a ChatTemplate, so it lies beside their files,
// in the form that --sft-template reads.

namespace bevatron {

/// Writes nothing if the tokenizer's files in `folder` say it all.
void write_template_copy(ChatTemplate format, const Path& folder);
std::optional<ChatTemplate> find_template_copy(const Path& folder);

}  // namespace bevatron
