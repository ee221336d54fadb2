#pragma once

#include <memory>
#include <vector>

#include "data/chat/conversation.h"
#include "data/images/image_format.h"
#include "data/tokenizer.h"

namespace bevatron {

/// Conversations to token ids, in one of Megatron's prompt formats or by a chat template.
/// Thread-safe.
class TurnEncoder {
 public:
  virtual ~TurnEncoder() = default;

  /// If `instructed`, a conversation without a system turn gets that of Megatron's formats.
  virtual MarkedText encode(const Conversation& conversation, bool instructed) const = 0;
  /// An instructed conversation, followed by the opening of an assistant's turn.
  virtual std::vector<int32_t> encode_prompt(const Conversation& conversation) const = 0;
  virtual int32_t end_of_turn() const = 0;
};

/// `tokenizer` must outlive the result.
std::unique_ptr<TurnEncoder> make_turn_encoder(const ImageFormat& format,
                                               const Tokenizer& tokenizer);

}  // namespace bevatron
