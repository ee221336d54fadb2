#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

namespace bevatron {

/// How a conversation is written as text: by a model's Jinja template, or else by patterns, from
/// which a template is made. The patterns may hold {bos} and {eos}, the tokenizer's
/// own tokens; those of the three roles hold {content}.
///
/// An assistant's turn is generation_prompt + assistant + end + after_end, and the loss covers the
/// middle two. The defaults add no wording at all.
struct ChatTemplate {
  std::string name = "plain";
  std::string start = "{bos}";
  std::string system = "{content}\n\n";
  std::string user = "{content}";
  /// For a turn with an {input}. Without this, the input follows the content after a blank line.
  std::optional<std::string> user_with_input;
  std::string generation_prompt;
  std::string assistant = "{content}";
  std::string end = "{eos}";  ///< One token, at which generation stops.
  std::string after_end;
  /// The system message of a conversation that does not begin with one.
  std::optional<std::string> default_system;
  /// The written system message goes before the content of the first user turn, as in LLaMA 2.
  bool system_inside_user = false;
  bool trim = false;  ///< Strips white space from both ends of each content.

  /// Plain text for the questions of Retro's fine-tuning, where each has a default. The hints
  /// follow a question, and the lead of a short answer follows the generation prompt.
  std::optional<std::string> choices_lead;
  std::optional<std::string> short_answer_hint;
  std::optional<std::string> short_answer_lead;
  std::optional<std::string> true_or_false_hint;
  std::optional<std::string> long_answer_hint;

  /// A template in Jinja, in place of the patterns, and the one for conversations with tools.
  std::optional<std::string> jinja;
  std::optional<std::string> tool_jinja;
  /// JSON objects of its variables: the tokenizer's bos_token and the like, and the user's.
  std::optional<std::string> special_tokens;
  std::optional<std::string> variables;
  /// YYYY-MM-DD, for strftime_now. A run keeps it, so that its records stay the same.
  std::optional<std::string> date;
  /// The template writes no end after the last answer, and the model stops with a token; add it.
  std::optional<bool> adds_end;

  bool operator==(const ChatTemplate&) const = default;
};

/// Calls visit(key, field) for each field, under its name in template files and checkpoints.
void visit_fields(ChatTemplate& format, auto& visit) {
  visit("name", format.name);
  visit("start", format.start);
  visit("system", format.system);
  visit("user", format.user);
  visit("user_with_input", format.user_with_input);
  visit("generation_prompt", format.generation_prompt);
  visit("assistant", format.assistant);
  visit("end", format.end);
  visit("after_end", format.after_end);
  visit("default_system", format.default_system);
  visit("system_inside_user", format.system_inside_user);
  visit("trim", format.trim);
  visit("choices_lead", format.choices_lead);
  visit("short_answer_hint", format.short_answer_hint);
  visit("short_answer_lead", format.short_answer_lead);
  visit("true_or_false_hint", format.true_or_false_hint);
  visit("long_answer_hint", format.long_answer_hint);
  visit("jinja", format.jinja);
  visit("tool_jinja", format.tool_jinja);
  visit("special_tokens", format.special_tokens);
  visit("variables", format.variables);
  visit("date", format.date);
  visit("adds_end", format.adds_end);
}

inline constexpr std::string_view kBuiltInTemplates =
    "instruction, chatml, llama2, llama3, retro, plain";
inline constexpr std::string_view kInputSeparator = "\n\n";

std::optional<ChatTemplate> built_in_template(std::string_view name);

/// A Jinja template, a folder or tokenizer_config.json that has one, or a JSON object with any of
/// the fields, on top of the built-in template that its "base" names.
ChatTemplate read_template_file(const Path& path);

/// Refuses a pattern that lacks a placeholder which it needs, or has one which it cannot fill.
void check_placeholders(const ChatTemplate& format);

struct PatternPart {
  enum class Kind { text, content, input, bos, eos };
  Kind kind;
  std::string_view text;  ///< As written in the pattern.
};

/// Cuts a pattern at its placeholders. A word in braces that is none of the four is an error.
std::vector<PatternPart> split_pattern(std::string_view pattern);

}  // namespace bevatron
