#include <fmt/format.h>

#include "data/chat/jinja.h"
#include "data/tokenizers/spelling.h"

namespace bevatron {
namespace {

std::string literal(std::string_view text) {
  const std::string escaped = replace_all(replace_all(text, "\\", "\\\\"), "'", "\\'");
  return "'" + replace_all(replace_all(escaped, "\n", "\\n"), "\r", "\\r") + "'";
}

class JinjaWriter {
 public:
  /// `bos` and `eos` are expressions.
  JinjaWriter(const ChatTemplate& format, std::string bos, std::string eos)
      : format_(format), bos_(std::move(bos)), eos_(std::move(eos)) {}

  std::string write() && {
    if (format_.default_system) {
      open("if not messages or messages[0]['role'] != 'system'");
      statement(fmt::format("set messages = [{{'role': 'system', 'content': {}}}] + messages",
                            literal(*format_.default_system)));
      close("endif");
    }
    print(format_.start);
    open("for message in messages");
    write_turn();
    close("endfor");
    open("if add_generation_prompt");
    print(format_.generation_prompt);
    close("endif");
    return std::move(source_);
  }

 private:
  void write_turn() {
    statement("set content = message['content']");
    open("if message['role'] == 'system'");
    format_.system_inside_user ? check_system_place() : print(format_.system);
    branch("elif message['role'] == 'user'");
    write_user_turn();
    branch("elif message['role'] == 'assistant'");
    print(format_.generation_prompt);
    open("generation");
    print(format_.assistant + format_.end);
    close("endgeneration");
    print(format_.after_end);
    branch("else");
    line("{{- raise_exception('The roles are system, user and assistant.') -}}");
    close("endif");
  }

  void check_system_place() {
    open("if not loop.first or (not loop.last and loop.nextitem['role'] != 'user')");
    line(R"({{- raise_exception("a system message must come first and a user's next") -}})");
    close("endif");
  }

  void write_user_turn() {
    if (format_.system_inside_user) {
      open("if loop.index0 == 1 and messages[0]['role'] == 'system'");
      statement(fmt::format("set content = {} + content",
                            expression(format_.system, "messages[0]['content']")));
      close("endif");
    }
    open("if message['input']");
    if (format_.user_with_input) {
      print(*format_.user_with_input);
    } else {
      statement(
          fmt::format("set content = content + {} + message['input']", literal(kInputSeparator)));
      print(format_.user);
    }
    branch("else");
    print(format_.user);
    close("endif");
  }

  std::string expression(std::string_view pattern, std::string_view content) const {
    std::vector<std::string> terms;
    for (const PatternPart& part : split_pattern(pattern)) {
      switch (part.kind) {
        case PatternPart::Kind::text: terms.push_back(literal(part.text)); break;
        case PatternPart::Kind::content: terms.emplace_back(content); break;
        case PatternPart::Kind::input: terms.emplace_back("message['input']"); break;
        case PatternPart::Kind::bos: terms.push_back(bos_); break;
        case PatternPart::Kind::eos: terms.push_back(eos_); break;
      }
    }
    return fmt::format("{}", fmt::join(terms, " + "));
  }

  void print(std::string_view pattern) {
    if (pattern.empty()) return;
    line("{{- " + expression(pattern, format_.trim ? "(content | trim)" : "content") + " -}}");
  }

  void line(const std::string& text) { source_ += std::string(2 * depth_, ' ') + text + '\n'; }
  void statement(const std::string& text) { line("{%- " + text + " -%}"); }
  void open(const std::string& text) {
    statement(text);
    ++depth_;
  }
  void close(const std::string& text) {
    --depth_;
    statement(text);
  }
  void branch(const std::string& text) {
    close(text);
    ++depth_;
  }

  const ChatTemplate& format_;
  std::string bos_;
  std::string eos_;
  std::string source_;
  size_t depth_ = 0;
};

}  // namespace

std::string to_jinja(const ChatTemplate& format, std::string_view bos, std::string_view eos) {
  return JinjaWriter(format, literal(bos), literal(eos)).write();
}

std::string to_jinja(const ChatTemplate& format) {
  return JinjaWriter(format, "bos_token", "eos_token").write();
}

}  // namespace bevatron
