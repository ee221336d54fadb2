#include "serve/tool_calls.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "base/json.h"
#include "data/tokenizers/spelling.h"
#include "serve/stop_strings.h"

namespace bevatron::serve {
namespace {

constexpr std::string_view kBlanks = " \t\r\n";
constexpr std::string_view kOpenings[] = {"<tool_call>",      "<function=",
                                          "[TOOL_CALLS]",     "<|python_tag|>",
                                          "<|tool_call|>",    "<｜tool▁calls▁begin｜>",
                                          "<function_calls>", "<|channel|>commentary to=functions.",
                                          "to=functions."};

size_t first_opening(std::string_view text) {
  const auto opens = [&](size_t at) {
    return std::ranges::any_of(
        kOpenings, [&](std::string_view opening) { return text.substr(at).starts_with(opening); });
  };
  size_t at = text.find_first_of("<[t");
  while (at != text.npos && !opens(at)) at = text.find_first_of("<[t", at + 1);
  return at;
}

/// LLaMA 3 answers with nothing but a call's JSON.
bool opens_with_json(std::string_view text) {
  const size_t first = text.find_first_not_of(kBlanks);
  return first != text.npos && (text[first] == '{' || text[first] == '[');
}

std::optional<Field> parse_strictly(std::string_view json) {
  if (!Json::accept(json)) return std::nullopt;
  try {
    return parse_field(json);
  } catch (const Error&) {
    return std::nullopt;
  }
}

/// Numbers keep their spelling.
std::string json_of(const Field& field) {
  if (field.kind == Field::Kind::null) return "null";
  if (field.kind == Field::Kind::string) return json_quoted(field.text);
  if (!field.is_list() && !field.is_object()) return field.text;
  std::string items;
  for (const Field& item : field.items) {
    if (!items.empty()) items += ", ";
    items += (field.is_object() ? json_quoted(item.key) + ": " : "") + json_of(item);
  }
  return field.is_object() ? "{" + items + "}" : "[" + items + "]";
}

/// Reads the calls that a text begins with. After a failure, it is of no more use.
class CallParser {
 public:
  CallParser(std::string_view text, std::span<const Field> tools) : rest_(text), tools_(tools) {}

  std::string_view rest() const { return rest_; }
  const std::vector<ToolCall>& calls() const { return calls_; }

  bool read() {
    if (take("<tool_call>")) {
      // Granite 3.1 writes no closing tag, and other models often stop just before it.
      return (is_at_json()         ? json_calls()
              : take("<function=") ? function()
                                   : keyed_call()) &&
             (take("</tool_call>") || trimmed(rest_).empty());
    }
    if (take("<function=")) return function();
    if (take("<｜tool▁calls▁begin｜>")) return deepseek_calls();
    if (take("<function_calls>")) return keyword_calls();
    if (take("<|channel|>commentary to=functions.") || take("to=functions.")) {  // gpt-oss's
      const std::string name = take_name();
      return take_until("<|message|>") && add(name, take_json());
    }
    if (take("[TOOL_CALLS]") && !is_at_json()) return mistral_call();
    if (!take("<|python_tag|>")) take("<|tool_call|>");
    do {
      if (!json_calls()) return false;
    } while (take(";"));
    take("<|/tool_call|>");
    return true;
  }

 private:
  bool is_at_json() const { return opens_with_json(rest_); }

  /// After any white space.
  bool take(std::string_view word) {
    const size_t at = std::min(rest_.find_first_not_of(kBlanks), rest_.size());
    if (!rest_.substr(at).starts_with(word)) return false;
    rest_.remove_prefix(at + word.size());
    return true;
  }

  /// Takes `end` too.
  std::optional<std::string_view> take_until(std::string_view end) {
    const size_t at = rest_.find(end);
    if (at == rest_.npos) return std::nullopt;
    const std::string_view before = rest_.substr(0, at);
    rest_.remove_prefix(at + end.size());
    return before;
  }

  std::string take_name() {
    take("");
    const std::string_view name = rest_.substr(0, rest_.find_first_of("<>[{(= \r\n"));
    rest_.remove_prefix(name.size());
    return std::string(name);
  }

  std::optional<Field> take_json() {
    take("");
    size_t end = 0;
    for (int depth = 0; end < rest_.size() && (end == 0 || depth > 0);) {
      const char mark = rest_[end];
      depth += mark == '{' || mark == '[' ? 1 : mark == '}' || mark == ']' ? -1 : 0;
      const std::string_view lexeme = rest_.substr(end, first_lexeme_size(rest_.substr(end)));
      // A bare word may end a call in parentheses.
      end += mark == '"' ? lexeme.size() : std::clamp<size_t>(lexeme.find(')'), 1, lexeme.size());
    }
    const std::string_view json = rest_.substr(0, end);
    rest_.remove_prefix(end);
    return parse_strictly(json);
  }

  const Field* function_named(std::string_view name) const {
    for (const Field& tool : tools_) {
      const Field* offered = tool.find({"function"});
      if (offered->find({"name"})->text == name) return offered;
    }
    return nullptr;
  }

  bool add(const std::string& name, std::optional<Field> arguments) {
    if (arguments && arguments->kind == Field::Kind::string)
      arguments = parse_strictly(arguments->text);
    if (function_named(name) == nullptr || !arguments || !arguments->is_object()) return false;
    calls_.push_back({name, json_of(*arguments)});
    return true;
  }

  /// {"name": ..., "arguments": {...}}, or a list of such.
  bool json_calls() {
    std::optional<Field> json = take_json();
    if (!json || json->items.empty()) return false;
    for (Field& call : json->is_list() ? std::span(json->items) : std::span(&*json, 1)) {
      const std::string name = call.take({"name"}).text;
      Field arguments = call.take({"arguments", "parameters"});
      if (arguments.kind == Field::Kind::null) arguments.kind = Field::Kind::object;
      call.take({"id"});
      call.take({"type"});
      if (!call.items.empty() || !add(name, std::move(arguments))) return false;
    }
    return true;
  }

  /// Between tags a string has no quotes, so only the tool's schema tells "1" from 1.
  Field argument(std::string_view name, std::string_view key, std::string_view value) const {
    const Field* type = function_named(name);
    for (const std::string_view step :
         std::initializer_list<std::string_view>{"parameters", "properties", key, "type"}) {
      if (type != nullptr) type = type->find({step});
    }
    const bool is_string =
        type != nullptr &&
        (type->text == "string" || std::ranges::count(type->items, "string", &Field::text) > 0);
    const std::string_view word = trimmed(value);
    std::optional<Field> field;
    if (!is_string) {
      field = parse_strictly(word == "True"    ? "true"
                             : word == "False" ? "false"
                             : word == "None"  ? "null"
                                               : word);
    }
    if (!field) field = Field::string("", std::string(value));
    field->key = key;
    return *std::move(field);
  }

  /// After "<function=": NAME>, JSON or <parameter=KEY>VALUE</parameter>..., and </function>.
  bool function() {
    const std::string name = take_name();
    if (!take(">")) return false;
    if (is_at_json()) return add(name, take_json()) && take("</function>");
    Field arguments{Field::Kind::object};
    while (take("<parameter=")) {
      const auto key = take_until(">");
      auto value = take_until("</parameter>");
      if (!key || !value) return false;
      if (value->starts_with('\n')) value->remove_prefix(1);
      if (value->ends_with('\n')) value->remove_suffix(1);
      arguments.items.push_back(argument(name, *key, *value));
    }
    return add(name, std::move(arguments)) && take("</function>");
  }

  /// GLM's: NAME <arg_key>KEY</arg_key> <arg_value>VALUE</arg_value>...
  bool keyed_call() {
    const std::string name = take_name();
    Field arguments{Field::Kind::object};
    while (take("<arg_key>")) {
      const auto key = take_until("</arg_key>");
      if (!key || !take("<arg_value>")) return false;
      const auto value = take_until("</arg_value>");
      if (!value) return false;
      arguments.items.push_back(argument(name, *key, *value));
    }
    // Without its tag, this call may have been cut between two arguments.
    return trimmed(rest_).starts_with("</tool_call>") && add(name, std::move(arguments));
  }

  /// NAME[CALL_ID]ID[ARGS]JSON, of which the markers are optional.
  bool mistral_call() {
    const std::string name = take_name();
    if (take("[CALL_ID]")) take_name();
    take("[ARGS]");
    return add(name, take_json());
  }

  /// OLMo's: NAME(KEY=JSON, ...) for each call, and </function_calls>.
  bool keyword_calls() {
    while (!take("</function_calls>")) {
      const std::string name = take_name();
      if (!take("(")) return false;
      Field arguments{Field::Kind::object};
      while (!take(")")) {
        const std::string key = take_name();
        std::optional<Field> value = take("=") ? take_json() : std::nullopt;
        if (!value) return false;
        arguments.items.emplace_back(*std::move(value)).key = key;
        take(",");
      }
      if (!add(name, std::move(arguments))) return false;
    }
    return !calls_.empty();
  }

  bool deepseek_calls() {
    while (take("<｜tool▁call▁begin｜>")) {
      std::string name = take_name();
      if (!take("<｜tool▁sep｜>")) return false;
      if (!is_at_json()) name = take_name();  // V3 first writes the word "function".
      take("```json");
      if (!add(name, take_json())) return false;
      take("```");
      if (!take("<｜tool▁call▁end｜>")) return false;
    }
    take("<｜tool▁calls▁end｜>");
    return !calls_.empty();
  }

  std::string_view rest_;
  std::span<const Field> tools_;
  std::vector<ToolCall> calls_;
};

}  // namespace

std::string ToolCallFinder::add(std::string_view piece) {
  if (tools_.empty()) return std::string(piece);
  held_ += piece;
  holds_all_ = holds_all_ || (at_start_ && opens_with_json(held_));
  if (holds_all_) return {};
  size_t end = first_opening(held_);
  holds_all_ = end != held_.npos;
  if (!holds_all_) {
    for (const std::string_view opening : kOpenings)
      end = std::min(end, held_.size() - unfinished_size(held_, opening));
  }
  // White space before a call belongs to it.
  std::string released = held_.substr(0, held_.substr(0, end).find_last_not_of(kBlanks) + 1);
  held_.erase(0, released.size());
  at_start_ = at_start_ && released.empty();
  return released;
}

ToolCallFinder::Rest ToolCallFinder::finish() {
  Rest rest;
  std::string_view text = held_;
  for (size_t at = at_start_ && opens_with_json(text) ? 0 : first_opening(text); at != text.npos;
       at = first_opening(text)) {
    CallParser parser(text.substr(at), tools_);
    if (parser.read()) {
      rest.text += text.substr(0, text.substr(0, at).find_last_not_of(kBlanks) + 1);
      rest.calls.insert(rest.calls.end(), parser.calls().begin(), parser.calls().end());
      text = trimmed(parser.rest()).empty() ? "" : parser.rest();
    } else {
      rest.text += text.substr(0, at + 1);
      text.remove_prefix(at + 1);
    }
  }
  rest.text += text;
  return rest;
}

}  // namespace bevatron::serve
