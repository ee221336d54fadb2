#include "data/energon/fields.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <optional>

#include "base/error.h"
#include "base/text.h"

namespace bevatron {
namespace {

/// One alternative of a field map's entry.
struct Access {
  std::string_view extension;
  std::vector<std::string_view> keys;
};

std::vector<Access> parse_accesses(std::string_view entry) {
  std::vector<Access> accesses;
  bool starts_anew = true;
  while (!entry.empty()) {
    const size_t end = std::min(entry.find_first_of(",[]"), entry.size());
    std::string_view word = entry.substr(0, end);
    if (starts_anew) {
      word.remove_prefix(std::min(word.find_first_not_of(' '), word.size()));
      accesses.push_back({word});
    } else if (!word.empty()) {
      accesses.back().keys.push_back(word);
    }
    starts_anew = entry.substr(end).starts_with(',');
    entry.remove_prefix(std::min(end + 1, entry.size()));
  }
  return accesses;
}

bool same_but_for_case(std::string_view one, std::string_view other) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  return std::ranges::equal(one, other, {}, lower, lower);
}

/// WebDataset decodes a member by what follows its last dot.
bool has_type(std::string_view extension, std::initializer_list<std::string_view> types) {
  const std::string_view own = extension.substr(extension.rfind('.') + 1);
  return std::ranges::any_of(types, [&](auto type) { return same_but_for_case(type, own); });
}

bool is_image(const TarMember& member) {
  return has_type(member.extension, {"jpg", "jpeg", "jfif", "png", "webp", "img", "image", "gif",
                                     "bmp", "tif", "tiff", "ppm", "pgm", "pbm", "avif", "heic"});
}

Json decoded(const TarMember& member) {
  const std::string origin = "the member ." + member.extension;
  if (has_type(member.extension,
               {"json", "jsn", "cls", "cls2", "class", "count", "index", "inx", "id"})) {
    return parse_json(member.contents, origin);
  }
  if (!has_type(member.extension, {"txt", "text", "transcript"})) {
    fail("{} is neither text nor JSON; store the field as .txt or .json", origin);
  }
  return decode_text(member.contents, origin, Unmarked::any_bytes);
}

const Json* child(const Json& value, std::string_view key) {
  if (value.is_object()) {
    const auto found = value.find(std::string(key));
    return found != value.end() ? &*found : nullptr;
  }
  int64_t index = 0;
  const auto [end, error] = std::from_chars(key.begin(), key.end(), index);
  if (!value.is_array() || error != std::errc() || end != key.end()) return nullptr;
  if (index < 0) index += std::ssize(value);
  return index >= 0 && index < std::ssize(value) ? &value[index] : nullptr;
}

std::optional<Json> follow(const TarMember& member, const std::vector<std::string_view>& keys) {
  const Json whole = decoded(member);
  const Json* value = &whole;
  for (const std::string_view key : keys) {
    value = child(*value, key);
    if (value == nullptr) return std::nullopt;
  }
  return std::make_optional<Json>(*value);
}

Role role_named(const std::string& name) {
  if (name == "human" || name == "user") return Role::user;
  if (name == "gpt" || name == "assistant") return Role::assistant;
  if (name == "system") return Role::system;
  fail("a turn is from {}; use human, gpt or system", excerpt(name));
}

}  // namespace

const TarMember* SampleFields::member(std::string_view extension) const {
  auto found = std::ranges::find(sample_.members, extension, &TarMember::extension);
  if (found == sample_.members.end()) {
    found = std::ranges::find_if(sample_.members, [&](const TarMember& other) {
      return same_but_for_case(other.extension, extension);
    });
  }
  return found != sample_.members.end() ? &*found : nullptr;
}

void SampleFields::fail_missing(const std::string& field) const {
  if (!is_mapped(field)) fail("the field_map has no `{}`", field);
  std::string present;
  for (const TarMember& member : sample_.members) {
    if (present.size() < 100) present += " " + excerpt(member.extension);
  }
  fail("the field_map's `{}: {}` finds nothing among the members{}", field, field_map_.at(field),
       present);
}

Json SampleFields::value(const std::string& field) const {
  if (!is_mapped(field)) fail_missing(field);
  for (const auto& [extension, keys] : parse_accesses(field_map_.at(field))) {
    const TarMember* found = member(extension);
    if (found == nullptr) continue;
    if (std::optional<Json> value = follow(*found, keys)) return std::move(*value);
  }
  fail_missing(field);
}

std::string SampleFields::text(const std::string& field) const {
  return text_of(value(field), field);
}

std::vector<std::string_view> SampleFields::images(const std::string& field) const {
  std::vector<std::string_view> all;
  for (const TarMember& member : sample_.members) {
    if (is_image(member)) all.emplace_back(member.contents);
  }
  for (const auto& [extension, keys] : parse_accesses(field_map_.at(field))) {
    if (extension == kAllImages) return all;
    const TarMember* found = member(extension);
    if (found == nullptr) continue;
    if (keys.empty()) return {found->contents};
    const std::optional<Json> list = follow(*found, keys);
    if (list && list->empty()) return {};
    if (list) fail("the field_map's `{}` is JSON, but must name a member such as jpg", field);
  }
  if (!all.empty()) fail_missing(field);
  return {};
}

std::string text_of(const Json& value, std::string_view what) {
  if (value.is_string()) return value.get<std::string>();
  if (value.is_boolean()) return value.get<bool>() ? "True" : "False";
  if (!value.is_number()) fail("`{}` is a JSON {}, but must be text", what, value.type_name());
  return value.dump();
}

Conversation conversation_of(const Json& turns) {
  constexpr std::string_view kForm = R"(must be a list of {"from": ..., "value": ...})";
  if (!turns.is_array()) fail("the conversation {}", kForm);
  Conversation conversation;
  for (const Json& turn : turns) {
    const auto either = [&](const char* key, const char* other) {
      const Json* value = turn.contains(key) ? child(turn, key) : child(turn, other);
      if (value == nullptr) fail("a turn has no \"{}\": the conversation {}", key, kForm);
      return text_of(*value, key);
    };
    conversation.push_back({role_named(either("from", "role")), either("value", "content")});
  }
  return conversation;
}

}  // namespace bevatron
