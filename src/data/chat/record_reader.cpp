#include "data/chat/record_reader.h"

#include <array>
#include <optional>

#include "base/error.h"
#include "base/text.h"
#include "data/chat/json_records.h"

namespace bevatron {
namespace {

using namespace json_records;

constexpr std::string_view kForms =
    "a record has instruction and output, prompt and completion, messages, or conversations";

Role role_of(std::string_view name) {
  constexpr auto kRoles = std::to_array<std::pair<std::string_view, Role>>({
      {"system", Role::system},
      {"developer", Role::system},
      {"user", Role::user},
      {"human", Role::user},
      {"assistant", Role::assistant},
      {"gpt", Role::assistant},
      {"chatgpt", Role::assistant},
      {"model", Role::assistant},
  });
  for (const auto& [known, role] : kRoles) {
    if (equal_ignoring_case(name, known)) return role;
  }
  fail("the role is {}; use system, user (or human) or assistant (or gpt)", excerpt(name));
}

ChatTurn turn_of(dom::element element) {
  if (!element.is_object()) fail(R"(it must be an object with "role" and "content")");
  const dom::object message = element.get_object().value_unsafe();
  if (const auto calls = find(message, {"tool_calls", "function_call"});
      calls && !calls->value.is_null() && simdjson::minify(calls->value) != "[]") {
    fail("'{}' is not supported; write the call into the content", calls->key);
  }
  const std::string weight = text_of(find(message, {"weight"}));
  const bool trained = weight != "0" && weight != "0.0";
  if (trained && !weight.empty() && weight != "1" && weight != "1.0") {
    fail("'weight' is {}; it must be 0 or 1", excerpt(weight));
  }
  return {.role = role_of(text_of(required(message, {"role", "from"}))),
          .content = text_of(required(message, {"content", "value"})),
          .input = text_of(find(message, {"input"})),
          .trained = trained};
}

void add_messages(const Member& member, Conversation& conversation) {
  int64_t number = 0;
  for (const dom::element message : list_of(member, "messages")) {
    ++number;
    try {
      conversation.push_back(turn_of(message));
    } catch (const Error& error) {
      fail("message {} of '{}': {}", number, member.key, error.what());
    }
  }
}

/// Text as one turn of `role`, or else a list of messages.
void add_side(const Member& member, Role role, Conversation& conversation) {
  if (member.value.is_array()) return add_messages(member, conversation);
  conversation.push_back({role, text_of(member)});
}

void add_history(const Member& history, Conversation& conversation) {
  constexpr std::string_view kPairs = "[question, answer] pairs";
  for (const dom::element entry : list_of(history, kPairs)) {
    const dom::array pair = list_of({history.key, entry}, kPairs);
    if (pair.size() != 2) fail("'{}' must be a list of {}", history.key, kPairs);
    Role role = Role::user;
    for (const dom::element side : pair) {
      conversation.push_back({role, text_of(Member{history.key, side})});
      role = Role::assistant;
    }
  }
}

Conversation conversation_of(dom::object record) {
  Conversation conversation;
  const auto messages = find(record, {"messages", "conversations"});
  const auto instruction = find(record, {"instruction"});
  const auto prompt = find(record, {"prompt"});
  if (has_value(messages)) {
    add_messages(*messages, conversation);
  } else if (instruction && (has_value(instruction) || !has_value(prompt))) {
    if (const auto history = find(record, {"history"}); has_value(history)) {
      add_history(*history, conversation);
    }
    conversation.push_back(
        {Role::user, text_of(instruction), text_of(find(record, {"input", "context"}))});
    conversation.push_back(
        {Role::assistant, text_of(required(record, {"output", "content", "response"}))});
  } else if (prompt) {
    add_side(*prompt, Role::user, conversation);
    for (ChatTurn& turn : conversation) turn.trained = false;
    add_side(required(record, {"completion", "response"}), Role::assistant, conversation);
  } else if (!messages) {
    fail("it has {}, but {}", keys_of(record), kForms);
  }

  const std::string system = text_of(find(record, {"system"}));
  if (!system.empty() && (conversation.empty() || conversation[0].role != Role::system)) {
    conversation.insert(conversation.begin(), {Role::system, system});
  }
  return conversation;
}

}  // namespace

std::string RecordPlace::text() const { return fmt::format("record {} (line {})", number, line); }

void read_conversations(const Path& file,
                        const std::function<void(const Conversation&, const RecordPlace&)>& take) {
  json_records::read(file, kForms, [&](dom::object record, const RecordPlace& place) {
    take(conversation_of(record), place);
  });
}

}  // namespace bevatron
