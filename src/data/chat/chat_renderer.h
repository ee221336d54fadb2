#pragma once

#include <optional>
#include <span>

#include "data/chat/chat_template.h"
#include "data/chat/conversation.h"
#include "data/jinja/template.h"

namespace bevatron {

/// A conversation as a template's values, in which each string is marked with its place in
/// `sources`.
struct Script {
  struct Source {
    int turn = kNoTurn;
    std::string_view key;  ///< The message's or the variable's.
    size_t group =
        0;  ///< Is the same for the strings of one key, or of one call, tool or document.
    size_t visible = 0;  ///< Its bytes that are not white space.
  };
  static constexpr int kNoTurn = -1;
  /// The sources of the two tokens that a tokenizer may not find in text.
  static constexpr int32_t kStartToken = 0;
  static constexpr int32_t kEndToken = 1;

  const Conversation& conversation;
  std::vector<jinja::Value> messages;
  jinja::Entries variables;
  std::vector<Source> sources{2};
  size_t bytes = 0;
  size_t groups = 0;
  bool has_tools = false;

  static size_t visible_bytes(std::string_view text);
  /// Whether the mark is of a message or a variable.
  static bool is_input(const jinja::Mark& mark) { return mark.source > kEndToken; }
  int turn_of(const jinja::Mark& mark) const {
    return is_input(mark) ? sources[mark.source].turn : kNoTurn;
  }
};

/// Runs a format's template on conversations, as apply_chat_template does. Thread-safe.
class ChatRenderer {
 public:
  /// `bos` and `eos` are for a format that does not name them itself.
  ChatRenderer(const ChatTemplate& format, const jinja::Text& bos, const jinja::Text& eos);

  /// The result views both arguments.
  Script script_of(const Conversation& conversation, const ChatVariables& variables = {}) const;
  /// Writes some of the script's messages and, if `prompts`, the opening of an answer.
  jinja::Text render(const Script& script, std::vector<jinja::Value> messages, bool prompts) const;
  /// Nothing where the template raises an error.
  std::optional<jinja::Text> try_render(const Script& script, std::vector<jinja::Value> messages,
                                        bool prompts) const;

  const jinja::Template& template_for(const Script& script) const;

 private:
  jinja::Value message_of(size_t turn, Script& script) const;
  std::optional<std::string> sample_text(const Conversation& conversation) const;
  void learn_content_form();
  void learn_argument_form();

  ChatTemplate format_;
  jinja::Template plain_;
  std::optional<jinja::Template> for_tools_;
  jinja::Entries variables_;
  std::time_t now_;
  bool wants_parts_ = false;       ///< A content is a list of parts, as for most image models.
  bool parses_arguments_ = false;  ///< A call's arguments must not come as a string of JSON.
};

}  // namespace bevatron
