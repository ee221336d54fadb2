#pragma once

#include "data/jinja/value.h"

// Values as text, spelled as Python spells them.

namespace bevatron::jinja {

/// Appends what {{ value }} writes.
void print(Run& run, const Value& value, Text& out);
/// The same as a text of its own. A string stays as it is, markup too.
Text printed(Run& run, const Value& value);

/// The arguments of json.dumps.
struct JsonStyle {
  bool ascii_only = false;
  std::optional<std::string> indent;
  std::string between_items = ", ";
  std::string after_key = ": ";
  bool sorted = false;
};
Text dumped(Run& run, const Value& value, const JsonStyle& style);

/// pattern % values
Text percent_format(Run& run, const Text& pattern, const Value& values);
/// pattern.format(...), whose fields are positions or names.
Text brace_format(Run& run, const Text& pattern, const Arguments& arguments);

}  // namespace bevatron::jinja
