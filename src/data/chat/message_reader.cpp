#include "data/chat/message_reader.h"

#include <algorithm>
#include <array>
#include <deque>

#include "base/error.h"
#include "base/text.h"
#include "data/tokenizers/spelling.h"

namespace bevatron {
namespace {

struct RoleName {
  std::string_view name;
  Role role;
  bool is_finer = false;  ///< A template that knows this name is given it.
};

constexpr RoleName kKnownRoles[] = {
    {"system", Role::system},
    {"developer", Role::system, true},
    {"user", Role::user},
    {"human", Role::user},
    {"assistant", Role::assistant},
    {"gpt", Role::assistant},
    {"chatgpt", Role::assistant},
    {"model", Role::assistant},
    {"function_call", Role::assistant},
    {"tool_call", Role::assistant},
    {"tool", Role::tool},
    {"observation", Role::tool},
    {"function", Role::tool},
    {"function_response", Role::tool},
    {"tool_response", Role::tool},
    {"ipython", Role::tool, true},
    {"environment", Role::tool, true},
};

const RoleName& role_named(std::string_view name) {
  for (const RoleName& known : kKnownRoles) {
    if (is_same_key(name, known.name)) return known;
  }
  fail("the role is {}; use system, user (or human), assistant (or gpt) or tool", excerpt(name));
}

/// Takes out the keys by which trainers say whether a message is learned.
std::optional<bool> take_training_mark(Field& owner) {
  for (const std::string_view key : {"train_detail", "training_detail", "train_details"}) {
    if (owner.has({key})) {
      fail("'{}' picks characters to learn, which is not supported; mark whole messages", key);
    }
  }
  std::optional<bool> trained;
  for (const std::string_view key :
       {"weight", "train", "training", "trainable", "loss", "loss_weight", "loss_scale",
        "loss_mask", "step_loss_mask", "masked", "mask"}) {
    const Field mark = owner.take({key});
    if (!mark.has_value()) continue;
    const std::optional<bool> is_one = mark.as_switch();
    if (!is_one) fail("'{}' is {}; it must be 0 or 1", key, excerpt(mark.text));
    if (key == "mask") fail("trainers differ in what 'mask' means; write \"train\": true or false");
    const bool says = *is_one != (key == "masked");
    if (trained && *trained != says) fail("'{}' contradicts another key of it; keep one", key);
    trained = says;
  }
  return trained;
}

class MessageReader {
 public:
  MessageReader(Conversation& conversation, std::set<std::string>& unread)
      : conversation_(conversation), unread_(unread) {}

  void add(Field message) {
    if (!message.is_object()) fail(R"(it must be an object with "role" and "content")");
    refuse_media(message);
    const RoleName& role = role_named(message.take_required({"role", "from"}).as_text());
    ChatTurn turn{.role = role.role};
    if (role.is_finer) turn.others.push_back(Field::string("role", std::string(role.name)));
    // OpenAI's `weight` is only for answers, yet files carry a 1 on every message.
    if (const Field* weight = message.find({"weight"});
        weight != nullptr && weight->text.starts_with('1') && role.role != Role::assistant) {
      unread_.insert(message.take({"weight"}).key);
    }
    const std::optional<bool> trained = take_training_mark(message);
    if (trained == true && role.role != Role::assistant) {
      fail("it is marked to be learned, but only an assistant's turns can be; remove the mark");
    }
    turn.trained = trained.value_or(true);

    calls_ = message.take({"tool_calls"}).unpacked();
    if (calls_.has_value()) calls_.as_list("calls");
    if (Field call = message.take({"function_call"}); call.has_value()) add_calls(std::move(call));
    take_reasoning(message, turn);
    if (role.name.ends_with("_call")) {
      read_call_turn(message.take_required({"content", "value"}), turn);
    } else {
      read_content(message, turn);
    }
    if (calls_.has_value()) turn.others.push_back(std::move(calls_));
    if (turn.role == Role::user) turn.input = message.take({"input"}).as_text();
    if (turn.role == Role::tool) link_result(message);
    for (Field& other : message.items) {
      if (!other.has_value()) continue;
      const bool can_be_traced = other.kind >= Field::Kind::string;
      if (!can_be_traced || other.key == "content" || other.key == "role")
        unread_.insert(other.key);
      if (other.key != "content" && other.key != "role") turn.others.push_back(std::move(other));
    }
    join_or_add(std::move(turn), role.name == "tool_call");
  }

 private:
  void read_content(Field& message, ChatTurn& turn) {
    const bool may_lack = calls_.has_value() || !turn.others.empty();
    Field content =
        may_lack ? message.take({"content", "value"}) : message.take_required({"content", "value"});
    const auto is_part = [](const Field& item) {
      return item.has({"type"}) && item.find({"type"})->text.ends_with("text") &&
             item.find({"text", "value"}) != nullptr;
    };
    const bool is_result = turn.role == Role::tool &&
                           (content.is_object() || (content.is_list() && content.items.empty()) ||
                            !std::ranges::all_of(content.items, is_part));
    if (is_result || (content.kind == Field::Kind::null && calls_.has_value())) {
      content.key = "content";
      turn.others.push_back(std::move(content));
    } else if (content.is_list()) {
      for (Field& part : content.items) read_part(part, turn);
    } else {
      turn.content = content.as_text();
    }
  }

  void read_part(Field& part, ChatTurn& turn) {
    if (part.kind == Field::Kind::string)
      fail("'{}' is not text; write it as one string", part.key);
    const std::string type = part.take({"type"}).as_text();
    if (take_training_mark(part) == !turn.trained && turn.role == Role::assistant) {
      fail(
          "a part is marked otherwise than its message, which is not supported; mark whole "
          "messages");
    }
    if (type == "tool_call") {
      add_calls(part.take_required({"value", "tool_call", "text"}));
    } else if (type == "reasoning" || type == "thinking") {
      add_reasoning(part.take_required({"value", "text", type}).as_text(), turn);
    } else if (type.empty() || type == "text" || type == "input_text" || type == "output_text") {
      turn.content += part.take_required({"text", "value"}).as_text();
    } else {
      fail("a part of type {} is not text; for images, see docs/guides/images.md", excerpt(type));
    }
    for (const Field& other : part.items) {
      if (other.has_value()) unread_.insert(other.key);
    }
  }

  static void add_reasoning(const std::string& text, ChatTurn& turn) {
    auto known = std::ranges::find(turn.others, "reasoning_content", &Field::key);
    if (known == turn.others.end())
      known = turn.others.insert(known, Field::string("reasoning_content", ""));
    known->text += text;
  }

  /// ShareGPT's: JSON, perhaps after reasoning.
  void read_call_turn(Field value, ChatTurn& turn) {
    constexpr std::string_view kOpen = "<think>";
    constexpr std::string_view kClose = "</think>";
    const std::string_view text = trimmed(value.text);
    if (const size_t close = text.find(kClose); text.starts_with(kOpen) && close != text.npos) {
      add_reasoning(std::string(trimmed(text.substr(kOpen.size(), close - kOpen.size()))), turn);
      value.text = std::string(text.substr(close + kClose.size()));
    }
    add_calls(std::move(value));
  }

  /// Adds a bare {"name": ..., "arguments": ...}, or a list of them, as OpenAI's calls.
  void add_calls(Field given) {
    given = std::move(given).unpacked();
    if (given.is_list()) {
      for (Field& call : given.items) add_calls(std::move(call));
      return;
    }
    if (!given.has({"name"}))
      fail(R"(a call must be JSON such as {{"name": "f", "arguments": {{}}}})");
    // Mistral's templates want nine letters or digits.
    const std::string id = fmt::format("call{:05}", ++call_count_);
    open_calls_.emplace_back(id, given.find({"name"})->text);
    given.key = "function";
    calls_.kind = Field::Kind::list;
    calls_.key = "tool_calls";
    calls_.items.push_back(Field::object(
        "tool_calls",
        {Field::string("id", id), Field::string("type", "function"), std::move(given)}));
  }

  /// Gives a tool's turn the id and the name of the call that it answers, if that had no id.
  void link_result(Field& message) {
    if (open_calls_.empty()) return;
    const auto& [id, name] = open_calls_.front();
    if (!message.has({"tool_call_id"})) message.items.push_back(Field::string("tool_call_id", id));
    if (!message.has({"name"})) message.items.push_back(Field::string("name", name));
    open_calls_.pop_front();
  }

  /// With the role tool_call, each call is a message of its own, after the answer that makes it.
  void join_or_add(ChatTurn turn, bool is_lone_call) {
    if (turn.role == Role::user) open_calls_.clear();
    ChatTurn* last = conversation_.empty() ? nullptr : &conversation_.back();
    if (!is_lone_call || last == nullptr || last->role != Role::assistant ||
        last->trained != turn.trained) {
      conversation_.push_back(std::move(turn));
      return;
    }
    for (Field& other : turn.others) {
      const auto known = std::ranges::find(last->others, other.key, &Field::key);
      if (known == last->others.end()) {
        last->others.push_back(std::move(other));
      } else {
        known->text += other.text;
        known->items.insert(known->items.end(), other.items.begin(), other.items.end());
      }
    }
  }

  Conversation& conversation_;
  std::set<std::string>& unread_;
  Field calls_;  ///< Of the message that is being read.
  std::deque<std::pair<std::string, std::string>> open_calls_;
  int call_count_ = 0;
};

}  // namespace

void take_reasoning(Field& owner, ChatTurn& turn) {
  const Field* found = owner.find({"reasoning_content", "thinking", "reasoning"});
  if (found == nullptr || found->kind == Field::Kind::null) return;
  const std::string text = owner.take({"reasoning_content", "thinking", "reasoning"}).as_text();
  turn.others.push_back(Field::string("reasoning_content", text));
  std::erase_if(owner.items,
                [&](const Field& other) { return other.key == "thinking" && other.text == text; });
}

void refuse_media(const Field& owner) {
  for (const std::string_view key : {"image", "images", "video", "videos", "audio", "audios"}) {
    if (!owner.has({key})) continue;
    fail(
        "it has '{0}', but these records are text; docs/guides/images.md says how to train on "
        "images, and --ignore-columns {0} trains without a record's",
        key);
  }
}

void read_messages(Field messages, Conversation& conversation, std::set<std::string>& unread) {
  messages = std::move(messages).unpacked();
  MessageReader reader(conversation, unread);
  int64_t number = 0;
  for (Field& message : messages.as_list("messages")) {
    ++number;
    try {
      reader.add(std::move(message));
    } catch (const Error& error) {
      fail("message {} of '{}': {}", number, messages.key, error.what());
    }
  }
}

bool holds_messages(const Field& side) {
  if (side.is_list()) return side.items.empty() || side.items[0].has({"role", "from"});
  return side.text.starts_with("[{\"") && side.text.find("\"role\"") != std::string::npos &&
         side.text.find("\"content\"") != std::string::npos && side.text.ends_with("}]");
}

}  // namespace bevatron
