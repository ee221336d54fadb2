#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace bevatron {

/// A JSON value of a record, with its key. A reader takes out the members that it understands, so
/// that what is left can be named to the user.
struct Field {
  enum class Kind { null, truth, number, string, list, object };

  Kind kind = Kind::null;
  std::string key;   ///< An item of a list has the list's, or the start of a very long one.
  std::string text;  ///< A string, or a number or truth value as it is spelled: 1.50 is not 1.5.
  std::vector<Field> items;

  static Field string(std::string key, std::string text);
  static Field object(std::string key, std::vector<Field> members);

  bool is_list() const { return kind == Kind::list; }
  bool is_object() const { return kind == Kind::object; }
  /// Not null, and no empty string, list or object: a table has every column in every row.
  bool has_value() const { return !text.empty() || !items.empty(); }

  /// The member under the first of `names` that has a value, or else an empty one. The case of keys
  /// does not matter, and of a repeated key the last counts, as in Python.
  const Field* find(std::initializer_list<std::string_view> names) const;
  bool has(std::initializer_list<std::string_view> names) const;
  /// The same member, taken out. It is null if there is none.
  Field take(std::initializer_list<std::string_view> names);
  Field take_required(std::initializer_list<std::string_view> names);

  /// A string, number or null, or a list of parts such as {"type": "text", "text": "..."}.
  std::string as_text() const;
  /// Nothing unless it is 0 or 1, or spelled as true or false in any case.
  std::optional<bool> as_switch() const;
  /// `what` names the items, for the message if it is no list.
  std::vector<Field>& as_list(std::string_view what);
  /// A table's cell holds a list or an object as a string of JSON. This gives that value.
  Field unpacked() &&;

  bool operator==(const Field&) const = default;

  /// For messages.
  std::string keys() const;
};

/// NaN, which is how pandas writes an empty cell, is null.
Field parse_field(std::string_view json, std::string key = {});

/// Keys and roles are the same in any case.
bool is_same_key(std::string_view a, std::string_view b);

}  // namespace bevatron
