#include "data/chat/field.h"

#include <algorithm>
#include <charconv>

#include "data/rows/json_faults.h"

namespace bevatron {
namespace {

namespace ondemand = simdjson::ondemand;

constexpr int kMaxFieldDepth = 64;
constexpr size_t kMaxItemKeyBytes = 128;

/// Every item has a copy, so a long key would make a list's memory grow with its text's square.
std::string key_for_items(const std::string& key) {
  size_t size = std::min(key.size(), kMaxItemKeyBytes);
  while (size > 0 && (key[size] & 0xC0) == 0x80) --size;
  return key.substr(0, size);
}

class FieldParser {
 public:
  // Within a list, even a lone scalar is a value like any other, and its end is checked.
  explicit FieldParser(std::string_view json) : json_(json), listed_(fmt::format("[{}]", json)) {}

  Field parse(std::string key) {
    ondemand::document document = checked(parser_.iterate(listed_));
    Field list{.key = std::move(key)};
    read(checked(document.get_value()), list, -1);
    if (list.items.size() != 1 || !document.current_location().error()) {
      fail_parsing(json_, simdjson::TAPE_ERROR);
    }
    return std::move(list.items[0]);
  }

 private:
  template <class T>
  T checked(simdjson::simdjson_result<T> result) const {
    if (result.error()) fail_parsing(json_, result.error());
    return std::move(result).value_unsafe();
  }

  void read(ondemand::value value, Field& field, int depth) const {
    if (depth > kMaxFieldDepth) fail("it nests more than {} levels deep", kMaxFieldDepth);
    const std::string_view token = value.raw_json_token();
    if (token.starts_with('{')) {
      field.kind = Field::Kind::object;
      for (auto entry : checked(value.get_object())) {
        ondemand::field member = checked(std::move(entry));
        Field& item = field.items.emplace_back();
        item.key = checked(member.unescaped_key());
        read(member.value(), item, depth + 1);
      }
    } else if (token.starts_with('[')) {
      field.kind = Field::Kind::list;
      const std::string key = key_for_items(field.key);
      for (auto item : checked(value.get_array())) {
        read(checked(item), field.items.emplace_back(Field{.key = key}), depth + 1);
      }
    } else if (token.starts_with('"')) {
      field.kind = Field::Kind::string;
      field.text = checked(value.get_string());
    } else {
      read_word(token.substr(0, token.find_first_of(" \t\r\n")), field);
    }
  }

  void read_word(std::string_view word, Field& field) const {
    if (word == "null" || word == "NaN") return;
    double number = 0;
    const bool is_truth = word == "true" || word == "false";
    if (!is_truth &&
        (word.empty() || std::from_chars(word.begin(), word.end(), number).ptr != word.end())) {
      fail_parsing(json_, simdjson::TAPE_ERROR);
    }
    field.kind = is_truth ? Field::Kind::truth : Field::Kind::number;
    field.text = word;
  }

  std::string_view json_;
  simdjson::padded_string listed_;
  ondemand::parser parser_;
};

}  // namespace

Field parse_field(std::string_view json, std::string key) {
  return FieldParser(json).parse(std::move(key));
}

bool is_same_key(std::string_view a, std::string_view b) {
  const auto lower = [](char letter) {
    return letter >= 'A' && letter <= 'Z' ? letter + 32 : letter;
  };
  return std::ranges::equal(a, b, {}, lower, lower);
}

Field Field::string(std::string key, std::string text) {
  return {Kind::string, std::move(key), std::move(text)};
}

Field Field::object(std::string key, std::vector<Field> members) {
  return {Kind::object, std::move(key), {}, std::move(members)};
}

const Field* Field::find(std::initializer_list<std::string_view> names) const {
  const Field* found = nullptr;
  if (!is_object()) return found;
  for (const std::string_view name : names) {
    for (const Field& member : items) {
      if (is_same_key(member.key, name)) found = &member;
    }
    if (found != nullptr && found->has_value()) break;
  }
  return found;
}

bool Field::has(std::initializer_list<std::string_view> names) const {
  const Field* member = find(names);
  return member != nullptr && member->has_value();
}

Field Field::take(std::initializer_list<std::string_view> names) {
  const Field* found = find(names);
  if (found == nullptr) return {.key = std::string(*names.begin())};
  const auto place = items.begin() + (found - items.data());
  Field member = std::move(*place);
  items.erase(place);
  return member;
}

Field Field::take_required(std::initializer_list<std::string_view> names) {
  if (find(names) == nullptr) fail("there is no '{}'; add it", *names.begin());
  return take(names);
}

std::string Field::as_text() const {
  if (!is_list() && !is_object()) return text;
  std::string joined;
  for (const Field& part : items) {
    const Field* piece = is_list() ? part.find({"text", "value"}) : nullptr;
    const auto says_more = [&](const Field& member) {
      return &member != piece && member.has_value() &&
             (member.key != "type" || member.text != "text");
    };
    if (piece == nullptr || !piece->items.empty() || std::ranges::any_of(part.items, says_more)) {
      fail("'{}' is not text; write it as one string", key);
    }
    joined += piece->text;
  }
  return joined;
}

std::optional<bool> Field::as_switch() const {
  if (text == "1" || text == "1.0" || is_same_key(text, "true")) return true;
  if (text == "0" || text == "0.0" || is_same_key(text, "false")) return false;
  return std::nullopt;
}

std::vector<Field>& Field::as_list(std::string_view what) {
  if (!is_list()) fail("'{}' must be a list of {}", key, what);
  return items;
}

Field Field::unpacked() && {
  const size_t first = text.find_first_not_of(" \t\r\n");
  if (first == text.npos || (text[first] != '[' && text[first] != '{')) return std::move(*this);
  try {
    return parse_field(text, key);
  } catch (const Error& error) {
    fail("'{}': {}", key, error.what());
  }
}

std::string Field::keys() const {
  std::string keys;
  for (const Field& member : items) {
    if (keys.size() < 200) keys += (keys.empty() ? "" : ", ") + excerpt(member.key);
  }
  return keys.empty() ? "no keys" : keys;
}

}  // namespace bevatron
