#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "data/chat/chat_template.h"
#include "data/chat/conversation.h"
#include "data/tokenizer.h"

namespace bevatron {

/// Conversations to token ids. The text is tokenized as a whole, as apply_chat_template does it.
/// All methods are thread-safe.
class ConversationEncoder {
 public:
  /// Refuses a template whose end is not one token of `tokenizer`, which must outlive this.
  ConversationEncoder(ChatTemplate format, const Tokenizer& tokenizer);

  std::vector<int32_t> encode(const Conversation& conversation) const;
  /// The same, followed by the opening of an assistant's turn.
  std::vector<int32_t> encode_prompt(const Conversation& conversation) const;

  /// Which of `ids`, the result of encode(conversation), the loss covers: each trained answer that
  /// is not blank, and its end token. A token that joins a prompt to its answer counts as answer.
  std::vector<bool> trained_tokens(const Conversation& conversation,
                                   std::span<const int32_t> ids) const;

  int32_t end_of_turn() const { return end_of_turn_; }

 private:
  ChatTemplate format_;
  const Tokenizer& tokenizer_;
  int32_t end_of_turn_;
};

}  // namespace bevatron
