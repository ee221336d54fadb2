#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <vector>

#include "data/chat/chat_template.h"
#include "data/chat/conversation.h"
#include "data/jinja/text.h"
#include "data/tokenizer.h"

namespace bevatron {

/// Conversations to token ids. The text is tokenized as a whole, as apply_chat_template does it.
/// All methods are thread-safe.
class ConversationEncoder {
 public:
  /// Refuses a template that cannot be run, and a pattern whose end is not one token of
  /// `tokenizer`, which must outlive this.
  ConversationEncoder(ChatTemplate format, const Tokenizer& tokenizer);
  ~ConversationEncoder();

  /// The loss covers the trained answers, each with its end token, unless all are blank. A token
  /// that joins a prompt to its answer counts as answer. `unwritten` gets the keys of the messages
  /// and variables that the template leaves out.
  MarkedText encode(const Conversation& conversation, const ChatVariables& variables = {},
                    std::set<std::string>* unwritten = nullptr) const;
  /// The conversation, followed by the opening of an assistant's turn.
  std::vector<int32_t> encode_prompt(const Conversation& conversation,
                                     const ChatVariables& variables = {}) const;

  /// For a caller that puts a text together itself.
  jinja::Text text_of(const Conversation& conversation, bool prompts,
                      const ChatVariables& variables = {}) const;
  std::vector<int32_t> ids_of(const jinja::Text& text) const;
  /// What follows a prompt's ids, without the end token. Patterns tokenize it by itself.
  std::vector<int32_t> encode_answer(std::string_view answer) const;

  /// The token that ends an answer; the end of a document if no single one does.
  int32_t end_of_turn() const;
  /// Whether the template writes an end token after a conversation's last answer.
  bool ends_last_answer() const;
  const Tokenizer& tokenizer() const;

 private:
  struct Parts;
  std::unique_ptr<const Parts> parts_;
};

}  // namespace bevatron
