#include "data/chat/chat_renderer.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>

#include "base/text.h"
#include "data/chat/jinja.h"
#include "data/tokenizers/spelling.h"

namespace bevatron {
namespace {

using jinja::Value;

constexpr std::array<std::string_view, 4> kTemplateRoles{"system", "user", "assistant", "tool"};

constexpr size_t kMaxKeys = 256;

Value word(std::string_view text) { return std::string(text); }

void put(jinja::Entries& entries, std::string_view key, Value value) {
  const auto has_key = [&](const auto& entry) { return entry.first.as_text()->bytes == key; };
  if (const auto known = std::ranges::find_if(entries, has_key); known != entries.end()) {
    known->second = std::move(value);
  } else if (entries.size() >= kMaxKeys) {
    fail("a message has more than {0} keys, or a record more than {0} settings", kMaxKeys);
  } else {
    entries.emplace_back(word(key), std::move(value));
  }
}

Value number_of(std::string_view spelling) {
  int64_t whole = 0;
  const auto [end, error] = std::from_chars(spelling.begin(), spelling.end(), whole);
  if (end == spelling.end() && error == std::errc()) return whole;
  if (end == spelling.end())
    fail("{} has more than 64 bits; write it as a string", excerpt(spelling));
  return std::strtod(std::string(spelling).c_str(), nullptr);
}

/// Makes values of one key of a message, or of one variable.
struct ValueMaker {
  Script* script = nullptr;  ///< Without one, strings get no mark.
  int turn = Script::kNoTurn;
  std::string_view key;

  Value string(std::string text) const {
    if (script == nullptr) return text;
    script->bytes += text.size() + 8;
    script->sources.push_back({turn, key, script->groups, Script::visible_bytes(text)});
    return jinja::Text::from_source(std::move(text),
                                    static_cast<int32_t>(script->sources.size() - 1));
  }

  /// A key's whole value. Each item of a list is a group of its own.
  Value whole(const Field& field) const {
    if (script == nullptr) return (*this)(field);
    ++script->groups;
    if (!field.is_list() || key == "content") return (*this)(field);
    std::vector<Value> items;
    for (const Field& item : field.items) {
      ++script->groups;
      items.push_back((*this)(item));
    }
    return Value::list(std::move(items));
  }

  Value operator()(const Field& field) const {
    if (script != nullptr) script->bytes += 8;
    if (field.kind == Field::Kind::null) return jinja::None();
    if (field.kind == Field::Kind::truth) return field.text == "true";
    if (field.kind == Field::Kind::number) return number_of(field.text);
    if (field.kind == Field::Kind::string) return string(field.text);
    if (field.is_list()) {
      std::vector<Value> items;
      items.reserve(field.items.size());
      for (const Field& item : field.items) items.push_back((*this)(item));
      return Value::list(std::move(items));
    }
    jinja::Entries entries;
    std::map<std::string_view, size_t> places;
    for (const Field& member : field.items) {
      const auto [place, is_new] = places.emplace(member.key, entries.size());
      if (is_new) entries.emplace_back(string(member.key), Value());
      entries[place->second].second = (*this)(member);
    }
    return Value::dict(std::move(entries));
  }
};

/// OpenAI's files hold each call's arguments as a string.
Field with_parsed_arguments(Field field) {
  if (field.key == "arguments") return std::move(field).unpacked();
  for (Field& item : field.items) item = with_parsed_arguments(std::move(item));
  return field;
}

std::time_t time_of(const std::optional<std::string>& date) {
  if (!date) return std::time(nullptr);
  std::tm day{.tm_isdst = -1};
  if (strptime(date->c_str(), "%F", &day) == nullptr) {
    fail("the template's date {} is not of the form 2024-07-26", excerpt(*date));
  }
  return std::mktime(&day);
}

jinja::Template compiled(const std::string& source, const ChatTemplate& format) {
  try {
    return jinja::Template(source);
  } catch (const Error& error) {
    fail("the chat template {}, {}; mend it, or choose another with --sft-template", format.name,
         error.what());
  }
}

}  // namespace

size_t Script::visible_bytes(std::string_view text) {
  return std::ranges::count_if(trimmed(text),
                               [](char byte) { return static_cast<uint8_t>(byte) > ' '; });
}

ChatRenderer::ChatRenderer(const ChatTemplate& format, const jinja::Text& bos,
                           const jinja::Text& eos)
    : format_(format),
      plain_(compiled(format.jinja ? *format.jinja : to_jinja(format), format)),
      variables_{{word("tools"), jinja::None()}, {word("documents"), jinja::None()}},
      now_(time_of(format.date)) {
  if (format.tool_jinja) for_tools_ = compiled(*format.tool_jinja, format);
  if (!format.special_tokens) {
    put(variables_, "bos_token", bos);
    put(variables_, "eos_token", eos);
  }
  for (const auto& json : {format.special_tokens, format.variables}) {
    for (const Field& given : parse_field(json.value_or("{}")).items) {
      put(variables_, given.key, ValueMaker()(given));
    }
  }
  if (!format.jinja) return;
  learn_content_form();
  learn_argument_form();
}

std::optional<std::string> ChatRenderer::sample_text(const Conversation& conversation) const {
  const Script script = script_of(conversation);
  std::optional<jinja::Text> text = try_render(script, script.messages, false);
  return text ? std::optional(std::move(text->bytes)) : std::nullopt;
}

void ChatRenderer::learn_content_form() {
  const auto writes_content = [&] {
    const std::string question = "Which way?";
    const auto text = sample_text({{Role::user, question}, {Role::assistant, "North."}});
    return text && text->find(question) != text->npos;
  };
  if (writes_content()) return;
  wants_parts_ = true;
  wants_parts_ = writes_content();
}

void ChatRenderer::learn_argument_form() {
  const Field calls = parse_field(
      R"([{"id": "call00001", "type": "function",
           "function": {"name": "go", "arguments": "{\"way\": \"north\"}"}}])",
      "tool_calls");
  const Conversation sample{{Role::user, "Go."}, {.role = Role::assistant, .others = {calls}}};
  const auto text_if = [&](bool parses) -> std::optional<std::string> {
    parses_arguments_ = parses;
    try {
      return sample_text(sample);
    } catch (const jinja::Refusal&) {
      return std::nullopt;  // A record with a call will say so.
    }
  };
  const std::optional<std::string> from_string = text_if(false);
  const std::optional<std::string> from_object = text_if(true);
  parses_arguments_ = from_object && from_object != from_string;
}

jinja::Value ChatRenderer::message_of(size_t turn, Script& script) const {
  const ChatTurn& said = script.conversation[turn];
  const auto maker = [&](std::string_view key) {
    return ValueMaker{&script, static_cast<int>(turn), key};
  };
  jinja::Entries message{{word("role"), word(kTemplateRoles[static_cast<size_t>(said.role)])}};
  if (std::ranges::count(said.others, "content", &Field::key) == 0) {
    std::string text = said.content;
    if (format_.jinja && !said.input.empty()) text.append(kInputSeparator).append(said.input);
    Value content = maker("content").whole(Field::string("", std::move(text)));
    if (wants_parts_) {
      content = Value::list({Value::dict({{word("type"), word("text")}, {word("text"), content}})});
    }
    put(message, "content", std::move(content));
  }
  if (!format_.jinja && !said.input.empty())
    put(message, "input", maker("input").whole(Field::string("", said.input)));
  for (const Field& other : said.others) {
    if (other.kind == Field::Kind::null) continue;
    if (other.key == "role") {
      const auto is_quoted = [&](char quote) {
        return format_.jinja &&
               format_.jinja->find(quote + other.text + quote) != std::string::npos;
      };
      if (is_quoted('"') || is_quoted('\'')) put(message, "role", other.text);
      continue;
    }
    const bool parses = parses_arguments_ && other.key == "tool_calls";
    const Value value = maker(other.key).whole(parses ? with_parsed_arguments(other) : other);
    put(message, other.key, value);
    // Templates differ in the name, so transformers gives it both.
    if (other.key == "reasoning_content") put(message, "thinking", value);
  }
  return Value::dict(std::move(message));
}

Script ChatRenderer::script_of(const Conversation& conversation,
                               const ChatVariables& variables) const {
  Script script{.conversation = conversation, .variables = variables_};
  for (size_t turn = 0; turn < conversation.size(); ++turn) {
    script.messages.push_back(message_of(turn, script));
  }
  for (const Field& given : variables) {
    const bool is_data = given.key == "tools" || given.key == "documents";
    put(script.variables, given.key,
        ValueMaker{is_data ? &script : nullptr, Script::kNoTurn, given.key}.whole(given));
    script.has_tools = script.has_tools || given.key == "tools";
  }
  return script;
}

const jinja::Template& ChatRenderer::template_for(const Script& script) const {
  return script.has_tools && for_tools_ ? *for_tools_ : plain_;
}

jinja::Text ChatRenderer::render(const Script& script, std::vector<Value> messages,
                                 bool prompts) const {
  jinja::Entries variables = script.variables;
  put(variables, "messages", Value::list(std::move(messages)));
  put(variables, "add_generation_prompt", prompts);
  try {
    return template_for(script).render(variables, script.bytes, now_);
  } catch (const jinja::Refusal& error) {
    fail<jinja::Refusal>("the chat template {}, {}; choose another with --sft-template",
                         format_.name, error.what());
  } catch (const Error& error) {
    fail("the chat template {} does not take this conversation: {}", format_.name, error.what());
  }
}

std::optional<jinja::Text> ChatRenderer::try_render(const Script& script,
                                                    std::vector<Value> messages,
                                                    bool prompts) const {
  try {
    return render(script, std::move(messages), prompts);
  } catch (const jinja::Refusal&) {
    throw;
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace bevatron
