#pragma once

#include "data/chat/chat_template.h"

namespace bevatron {

/// In the order of --sft-tokenizer-prompt-format's choices.
enum class PackStyle { nemotron_h_aligned, nemotron_nano_v2, identity, tokenizers_own };

/// How the conversations of Megatron's --sft are written and learned.
struct PackFormat {
  ChatTemplate chat;
  bool learns_all = false;         ///< Otherwise only the assistant's turns.
  int64_t unlearned_opening = 0;   ///< Tokens at the start of each of those turns.
  std::optional<int32_t> padding;  ///< A token that is never learned.
};

/// Any but the tokenizer's own, and without its padding.
PackFormat built_in_pack_format(PackStyle style);

}  // namespace bevatron
