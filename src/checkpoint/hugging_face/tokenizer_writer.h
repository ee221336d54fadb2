#pragma once

#include "base/log.h"
#include "checkpoint/hugging_face/config.h"
#include "data/chat/chat_template.h"
#include "data/tokenizer.h"

namespace bevatron::hugging_face {

/// Writes the files from which AutoTokenizer makes the same tokenizer, and returns its ids.
SpecialIds write_tokenizer(const TokenizerSpec& spec,
                           const std::optional<ChatTemplate>& chat_template, const Path& folder,
                           const Log& log);

}  // namespace bevatron::hugging_face
