#pragma once

#include <string_view>

#include "checkpoint/tokenizer_copy.h"
#include "data/chat/chat_template.h"

namespace bevatron::hugging_face {

/// Changes a tokenizer's exported files so that transformers writes conversations as `format`
/// does, and stops at the end of an answer. `eos` spells the end token in those files. The
/// tokenizer's own template stays as it was published.
void add_chat_template(TokenizerCopy& copy, const TokenizerSpec& spec, const Tokenizer& tokenizer,
                       const ChatTemplate& format, std::string_view eos);

}  // namespace bevatron::hugging_face
