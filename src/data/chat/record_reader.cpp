#include "data/chat/record_reader.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <optional>

#include "data/corpus/corpus_reader.h"
#include "data/corpus/json_faults.h"

namespace bevatron {
namespace {

namespace dom = simdjson::dom;

constexpr std::string_view kForms =
    "a record has instruction and output, prompt and completion, messages, or conversations";

bool is_number(std::string_view word) {
  double value = 0;
  return word.find_first_not_of("0123456789+-.eE") == word.npos &&
         std::from_chars(word.begin(), word.end(), value).ptr == word.end();
}

/// Quotes numbers and truth values, so that an answer keeps its spelling: 1.50 is not 1.5. NaN is
/// how pandas writes an empty cell.
std::string with_scalars_quoted(std::string_view record) {
  std::string result;
  while (!record.empty()) {
    const std::string_view word = record.substr(0, first_lexeme_size(record));
    if (is_number(word) || word == "true" || word == "false" || word.ends_with("Infinity")) {
      result.append("\"").append(word).append("\"");
    } else {
      result += word == "NaN" ? "null" : word;
    }
    record.remove_prefix(word.size());
  }
  return result;
}

bool equal_ignoring_case(std::string_view text, std::string_view lower) {
  return std::ranges::equal(text, lower, {}, [](char letter) {
    return letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  });
}

/// A value, and the key under which errors name it.
struct Member {
  std::string_view key;
  dom::element value;
};

/// The first of `names` that has a value, or else one that is null: a table that mixes forms has
/// every column in every record. Of a repeated key the last counts, as in Python.
std::optional<Member> find(dom::object object, std::initializer_list<std::string_view> names) {
  std::optional<Member> found;
  for (const std::string_view name : names) {
    for (const auto field : object) {
      if (equal_ignoring_case(field.key, name)) found = {field.key, field.value};
    }
    if (found && !found->value.is_null()) break;
  }
  return found;
}

std::string keys_of(dom::object object) {
  std::string keys;
  for (const auto field : object) {
    if (keys.size() < 200) keys += (keys.empty() ? "" : ", ") + excerpt(field.key);
  }
  return keys.empty() ? "no keys" : keys;
}

Member required(dom::object object, std::initializer_list<std::string_view> names) {
  if (const auto member = find(object, names)) return *member;
  fail("there is no '{}' beside {}; add it", *names.begin(), keys_of(object));
}

/// A string, null, or a list of parts such as {"type": "text", "text": "..."}.
std::string text_of(const std::optional<Member>& member) {
  if (!member || member->value.is_null()) return {};
  if (member->value.is_string()) return std::string(member->value.get_string().value_unsafe());
  std::string text;
  dom::array parts;
  bool is_text = member->value.get(parts) == simdjson::SUCCESS;
  if (is_text) {
    for (const dom::element part : parts) {
      std::string_view piece;
      is_text = is_text && part["text"].get(piece) == simdjson::SUCCESS;
      text += piece;
    }
  }
  if (!is_text) fail("'{}' is not text; write it as one string", member->key);
  return text;
}

dom::array list_of(const Member& member, std::string_view items) {
  if (!member.value.is_array()) fail("'{}' must be a list of {}", member.key, items);
  return member.value.get_array().value_unsafe();
}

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

bool has_value(const std::optional<Member>& member) { return member && !member->value.is_null(); }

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

Conversation parse_record(dom::parser& parser, std::string_view text) {
  dom::element root;
  if (const auto error = parser.parse(with_scalars_quoted(text)).get(root)) {
    fail_parsing(text, error);
  }
  if (!root.is_object()) fail("{} is not an object; {}", excerpt(text), kForms);
  return conversation_of(root.get_object().value_unsafe());
}

}  // namespace

std::string RecordPlace::text() const { return fmt::format("record {} (line {})", number, line); }

void read_conversations(const Path& file,
                        const std::function<void(const Conversation&, const RecordPlace&)>& take) {
  CorpusReader reader(file);
  dom::parser parser;
  RecordPlace place;
  while (const std::optional<CorpusChunk> chunk = reader.next()) {
    if (chunk->format == CorpusFormat::plain_text) {
      fail("{} is neither a JSON array nor JSON Lines; save it as one of them, where {}",
           file.string(), kForms);
    }
    for (const auto& [begin, end, line] : chunk->records) {
      place = {place.number + 1, line};
      try {
        take(parse_record(parser, std::string_view(chunk->text).substr(begin, end - begin)), place);
      } catch (const Error& error) {
        fail("{}, {}: {}", file.string(), place.text(), error.what());
      }
    }
  }
}

}  // namespace bevatron
