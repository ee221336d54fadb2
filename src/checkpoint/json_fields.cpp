#include "checkpoint/json_fields.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace bevatron {
namespace {

std::string serialised(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace

JsonField JsonField::parse(std::string_view text, const std::string& origin) {
  return {std::make_shared<const Json>(parse_json(text, origin)), origin, ""};
}

JsonField JsonField::read(const Path& file, int64_t max_bytes) {
  return {std::make_shared<const Json>(read_json_file(file, max_bytes)), file.string(), ""};
}

JsonField JsonField::child(const Json& value, std::string_view step) const {
  return {std::shared_ptr<const Json>(value_, &value), origin_,
          fmt::format("{}{}{}", path_, path_.empty() ? "" : ".", step)};
}

void JsonField::refuse(std::string_view requirement) const {
  fail("{}: {} is {:.100}, but {}", origin_, path_.empty() ? "the content" : path_,
       serialised(*value_), requirement);
}

bool JsonField::has(std::string_view key) const {
  if (!value_->is_object()) refuse("it must be an object");
  return value_->contains(std::string(key));
}

std::optional<JsonField> JsonField::find(std::string_view key) const {
  if (!has(key)) return std::nullopt;
  const Json& member = value_->at(std::string(key));
  if (member.is_null()) return std::nullopt;
  return child(member, key);
}

JsonField JsonField::operator[](std::string_view key) const {
  if (auto member = find(key)) return *std::move(member);
  fail("{}: {} is missing", origin_, child(*value_, key).path_);
}

std::vector<std::pair<std::string, JsonField>> JsonField::members() const {
  if (!value_->is_object()) refuse("it must be an object");
  std::vector<std::pair<std::string, JsonField>> members;
  for (const auto& [key, value] : value_->get_ref<const Json::object_t&>()) {
    members.emplace_back(key, child(value, key));
  }
  return members;
}

void JsonField::expect_only(const std::vector<std::string_view>& known) const {
  for (const auto& [key, member] : members()) {
    if (member.value_->is_null() || std::ranges::count(known, key) > 0) continue;
    member.refuse("this version of bevatron has no such field; use the version that wrote it");
  }
}

bool JsonField::is_list() const { return value_->is_array(); }

std::vector<JsonField> JsonField::items() const {
  if (!value_->is_array()) refuse("it must be a list");
  std::vector<JsonField> items;
  for (const Json& item : *value_) items.push_back(child(item, std::to_string(items.size())));
  return items;
}

template <>
bool JsonField::as() const {
  if (!value_->is_boolean()) refuse("it must be true or false");
  return value_->get<bool>();
}

template <>
uint64_t JsonField::as() const {
  if (!value_->is_number_unsigned()) refuse("it must be a whole number, 0 or more");
  return value_->get<uint64_t>();
}

template <>
int64_t JsonField::as() const {
  if (!value_->is_number_integer()) refuse("it must be a whole number");
  if (value_->is_number_unsigned() && !std::in_range<int64_t>(as<uint64_t>())) {
    refuse("it must be below 2^63");
  }
  return value_->get<int64_t>();
}

int64_t JsonField::integer_in(int64_t least, int64_t most) const {
  const auto value = as<int64_t>();
  if (value < least || value > most) refuse(fmt::format("it must be from {} to {}", least, most));
  return value;
}

template <>
int JsonField::as() const {
  return static_cast<int>(
      integer_in(std::numeric_limits<int>::min(), std::numeric_limits<int>::max()));
}

template <>
std::string JsonField::as() const {
  if (!value_->is_string()) refuse("it must be a string");
  return value_->get<std::string>();
}

template <>
double JsonField::as() const {
  if (value_->is_number()) return value_->get<double>();
  if (value_->is_string()) {
    const auto word = as<std::string>();
    if (word == "inf" || word == "-inf" || word == "nan") return std::stod(word);
  }
  refuse("it must be a number");
}

}  // namespace bevatron
