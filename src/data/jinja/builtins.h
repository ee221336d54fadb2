#pragma once

#include <span>

#include "data/jinja/value.h"

// The filters, tests, methods and functions that a template may call.

namespace bevatron::jinja {

/// One call of a builtin, with its arguments in the order of its parameters.
struct Call {
  Run& run;
  std::string_view name;
  const Value& subject;  ///< What is filtered or tested, or has the method.
  std::vector<std::optional<Value>> given;
  Arguments rest;  ///< All arguments of a builtin that takes any.

  /// Null for an argument that is absent or none.
  const Value* optional(size_t place) const;
  const Value& required(size_t place) const;
  const Text* optional_text(size_t place) const;
  const Text& text(size_t place) const;
  int64_t integer(size_t place, int64_t fallback) const;
  bool flag(size_t place) const { return given[place] && given[place]->is_true(); }
};

struct Builtin {
  std::string_view name;
  std::string_view parameters;  ///< Their names between spaces, or "*" for any.
  Value (*body)(Call&);

  Value operator()(Run& run, const Value& subject, Arguments arguments) const;
};

/// These give null for a name that has none.
const Builtin* find_builtin(std::span<const Builtin> table, std::string_view name);
const Builtin* find_filter(std::string_view name);
const Builtin* find_test(std::string_view name);
const Builtin* find_function(std::string_view name);

/// Calls what `find_filter` or `find_test` gave, and refuses null by `name`.
Value apply_filter(Run& run, const Builtin* filter, std::string_view name, const Value& subject,
                   Arguments arguments);

/// A builtin as a value that can be called.
Value bound(Run& run, const Builtin& builtin, Value subject = {});

/// Nothing if Python's type has no such attribute. One that would change the value is undefined.
std::optional<Value> method_of(Run& run, const Value& value, std::string_view name);
/// The pairs of a dict, as tuples.
std::vector<Value> pairs_of(Run& run, const Dict& dict);

}  // namespace bevatron::jinja
