#pragma once

#include "data/jinja/value.h"

namespace bevatron::jinja {

enum class Operator {
  add,
  subtract,
  multiply,
  divide,
  floor_divide,
  modulo,
  power,
  concatenate,
  equal,
  not_equal,
  less,
  less_or_equal,
  greater,
  greater_or_equal,
  in,
  not_in,
};

Value operate(Run& run, Operator op, const Value& left, const Value& right);
bool is_equal(Run& run, const Value& left, const Value& right);
bool is_less(Run& run, const Value& left, const Value& right);

/// What a `for` goes through: a dict's keys, or a string's characters.
std::vector<Value> items_of(Run& run, const Value& value);
int64_t length_of(Run& run, const Value& value);

/// Null if the key is absent.
const Value* find_entry(Run& run, const Entries& entries, const Value& key);
const Value* find_entry(Run& run, const Entries& entries, std::string_view key);
void set_entry(Run& run, Entries& entries, Value key, Value value);

/// value.name, which prefers a method to a key, and value[key], which prefers the key.
Value attribute_of(Run& run, const Value& value, std::string_view name);
Value item_of(Run& run, const Value& value, const Value& key);
/// value[start:stop:step], where each may be none.
Value slice_of(Run& run, const Value& value, const Value& start, const Value& stop,
               const Value& step);

}  // namespace bevatron::jinja
