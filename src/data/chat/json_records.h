#pragma once

#include <simdjson.h>

#include <optional>

#include "data/chat/record_reader.h"

// Files of JSON records, read leniently: keys in any case, and numbers as they are spelled.

namespace bevatron::json_records {

namespace dom = simdjson::dom;

/// Calls `take` with each object of a JSON array or JSON Lines file. An error, also one that `take`
/// throws, names the file and the place. `forms` tells the user what a record should hold.
void read(const Path& file, std::string_view forms,
          const std::function<void(dom::object, const RecordPlace&)>& take);

/// A value, and the key under which errors name it.
struct Member {
  std::string_view key;
  dom::element value;
};

/// The first of `names` that has a value, or else one that is null: a table that mixes forms has
/// every column in every record. Of a repeated key the last counts, as in Python.
std::optional<Member> find(dom::object object, std::initializer_list<std::string_view> names);
Member required(dom::object object, std::initializer_list<std::string_view> names);
inline bool has_value(const std::optional<Member>& member) {
  return member && !member->value.is_null();
}

/// A string, null, or a list of parts such as {"type": "text", "text": "..."}.
std::string text_of(const std::optional<Member>& member);
dom::array list_of(const Member& member, std::string_view items);

/// For messages.
std::string keys_of(dom::object object);
bool equal_ignoring_case(std::string_view text, std::string_view lower);

}  // namespace bevatron::json_records
