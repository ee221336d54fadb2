// What may follow `|`.

#include <algorithm>
#include <charconv>
#include <cmath>

#include "data/jinja/builtins.h"
#include "data/jinja/operators.h"
#include "data/jinja/printing.h"
#include "data/jinja/strings.h"
#include "data/tokenizers/spelling.h"

namespace bevatron::jinja {
namespace {

constexpr int64_t kMaxIndent = 1024;

Text subject_text(Call& c) { return printed(c.run, c.subject); }
std::vector<Value> subject_items(Call& c) { return items_of(c.run, c.subject); }
Value generator(std::vector<Value> items) {
  return Value::list(std::move(items), ListKind::generator);
}

template <class Number>
std::optional<Number> number_in(std::string_view text) {
  text = trimmed(text);
  if (text.starts_with('+')) text.remove_prefix(1);
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

/// Follows a path such as "function.name" or "calls.0". Without one, it gives the item.
Value at_path(Run& run, Value item, const Value* path) {
  if (path == nullptr) return item;
  if (path->as_text() == nullptr) return item_of(run, item, *path);
  const Text dot{"."};
  for (const Value& part : split_text(run, *path->as_text(), &dot, -1)) {
    const auto place = number_in<int64_t>(part.as_text()->bytes);
    item = item_of(run, item, place ? Value(*place) : part);
  }
  return item;
}

/// Each item after the key by which it is sorted or told from others.
Entries with_keys(Run& run, const std::vector<Value>& items, const Value* path, bool keeps_case) {
  Entries keyed;
  for (const Value& item : items) {
    run.spend(2);
    Value key = at_path(run, item, path);
    if (!keeps_case && key.as_text() != nullptr) key = in_case(run, *key.as_text(), Case::lower);
    keyed.emplace_back(std::move(key), item);
  }
  return keyed;
}

Value sorted_by_keys(Run& run, Entries keyed, bool reversed) {
  std::ranges::stable_sort(keyed, [&](const auto& a, const auto& b) {
    return reversed ? is_less(run, b.first, a.first) : is_less(run, a.first, b.first);
  });
  std::vector<Value> items;
  for (auto& entry : keyed) items.push_back(std::move(entry.second));
  return Value::list(std::move(items));
}

std::vector<Value> subject_pairs(Call& c) {
  if (c.subject.as_dict() == nullptr)
    fail("{} takes a dict, not {}", c.name, c.subject.described());
  return pairs_of(c.run, *c.subject.as_dict());
}

Value dictsort_filter(Call& c) {
  const Value side = int64_t{c.optional(1) != nullptr && c.text(1).bytes == "value" ? 1 : 0};
  return sorted_by_keys(c.run, with_keys(c.run, subject_pairs(c), &side, c.flag(0)), c.flag(2));
}

Value sort_filter(Call& c) {
  const Value* path = c.optional(2);
  if (path != nullptr && path->as_text() != nullptr &&
      c.text(2).bytes.find(',') != std::string::npos) {
    refuse("a sort by several attributes");
  }
  return sorted_by_keys(c.run, with_keys(c.run, subject_items(c), path, c.flag(1)), c.flag(0));
}

Value unique_filter(Call& c) {
  Entries seen;
  std::vector<Value> items;
  for (auto& entry : with_keys(c.run, subject_items(c), c.optional(1), c.flag(0))) {
    if (find_entry(c.run, seen, entry.first) != nullptr) continue;
    items.push_back(entry.second);
    seen.push_back(std::move(entry));
  }
  return generator(std::move(items));
}

template <bool largest>
Value extreme_filter(Call& c) {
  const Entries keyed = with_keys(c.run, subject_items(c), c.optional(1), c.flag(0));
  const auto best = std::ranges::min_element(keyed, [&](const auto& a, const auto& b) {
    return largest ? is_less(c.run, b.first, a.first) : is_less(c.run, a.first, b.first);
  });
  return best != keyed.end() ? best->second : Value();
}

/// Takes the first of the listed arguments out of `arguments`.
Value take_first(Call& c, Arguments& arguments) {
  if (arguments.listed.empty()) fail("{} lacks an argument", c.name);
  Value first = std::move(arguments.listed.front());
  arguments.listed.erase(arguments.listed.begin());
  return first;
}

/// Applies the filter or test that the first of `arguments` names, with the others.
Value apply_named(Call& c, const Builtin* (*find)(std::string_view), const Value& item,
                  Arguments arguments) {
  c.run.spend(8 + arguments.listed.size() + arguments.named.size());
  const std::string name = printed(c.run, take_first(c, arguments)).bytes;
  return apply_filter(c.run, find(name), name, item, std::move(arguments));
}

Value map_filter(Call& c) {
  if (!c.subject.is_true()) return generator({});
  const Value* path = find_entry(c.run, c.rest.named, std::string_view("attribute"));
  const Value* fallback = find_entry(c.run, c.rest.named, std::string_view("default"));
  // With each level in an argument of its own, a chain of maps could outgrow the stack.
  if (c.rest.listed.size() > 8) refuse("map with more than 8 arguments");
  std::vector<Value> items = subject_items(c);
  for (Value& item : items) {
    if (path == nullptr || !c.rest.listed.empty()) {
      item = apply_named(c, find_filter, item, c.rest);
      continue;
    }
    item = at_path(c.run, item, path);
    if (item.is_undefined() && fallback != nullptr && !fallback->is_none()) item = *fallback;
  }
  return generator(std::move(items));
}

template <bool keeps, bool by_attribute>
Value select_filter(Call& c) {
  if (!c.subject.is_true()) return generator({});
  const Value path = by_attribute ? take_first(c, c.rest) : Value();
  std::vector<Value> items = subject_items(c);
  std::erase_if(items, [&](const Value& item) {
    const Value tested = at_path(c.run, item, by_attribute ? &path : nullptr);
    return (c.rest.listed.empty() ? tested : apply_named(c, find_test, tested, c.rest)).is_true() !=
           keeps;
  });
  return generator(std::move(items));
}

Value join_filter(Call& c) {
  Text text;
  const std::vector<Value> items = subject_items(c);
  for (const Value& item : items) {
    if (&item != items.data() && c.given[0]) print(c.run, *c.given[0], text);
    print(c.run, at_path(c.run, item, c.optional(1)), text);
  }
  return text;
}

Value sum_filter(Call& c) {
  Value sum = c.given[1].value_or(int64_t{0});
  for (const Value& item : subject_items(c)) {
    sum = operate(c.run, Operator::add, sum, at_path(c.run, item, c.optional(0)));
  }
  return sum;
}

Value first_filter(Call& c) {
  const List* list = c.subject.as_list();
  if (list != nullptr && list->kind == ListKind::generator) {
    return list->consumed < list->items.size() ? list->items[list->consumed++] : Value();
  }
  const std::vector<Value> items = subject_items(c);
  return items.empty() ? Value() : items.front();
}

Value last_filter(Call& c) {
  return length_of(c.run, c.subject) == 0 ? Value() : subject_items(c).back();
}

Value reverse_filter(Call& c) {
  if (c.subject.as_text() != nullptr)
    return slice_of(c.run, c.subject, None(), None(), int64_t{-1});
  std::vector<Value> items = subject_items(c);
  std::ranges::reverse(items);
  const List* list = c.subject.as_list();
  const bool was_generator = list != nullptr && list->kind == ListKind::generator;
  return Value::list(std::move(items), was_generator ? ListKind::list : ListKind::generator);
}

/// An indent is a string, or a number of spaces.
std::string indent_of(Call& c, size_t place, int64_t fallback) {
  if (c.optional(place) != nullptr && c.given[place]->as_text() != nullptr) {
    c.run.spend(c.text(place));
    return c.text(place).bytes;
  }
  const int64_t width = std::max<int64_t>(c.integer(place, fallback), 0);
  if (width > kMaxIndent) refuse(fmt::format("an indent of more than {}", kMaxIndent));
  std::string spaces(width, ' ');
  return spaces;
}

Value indent_filter(Call& c) {
  if (c.subject.as_text() == nullptr) fail("indent takes a string, not {}", c.subject.described());
  const Text indent{indent_of(c, 0, 4)};
  Text whole = subject_text(c);
  whole.bytes += '\n';
  Text text;
  const std::vector<Value> lines = split_lines(c.run, whole, false);
  for (const Value& line : lines) {
    const bool is_first = &line == lines.data();
    if (!is_first) text.bytes += '\n';
    if (is_first ? c.flag(1) : c.flag(2) || line.is_true()) c.run.append(text, indent);
    c.run.append(text, *line.as_text());
  }
  return text;
}

Value tojson_filter(Call& c) {
  JsonStyle style{.ascii_only = c.flag(0), .sorted = c.flag(3)};
  if (c.optional(1) != nullptr) {
    style.indent = indent_of(c, 1, 0);
    style.between_items = ",";
  }
  if (const Value* given = c.optional(2)) {
    const std::vector<Value> separators = items_of(c.run, *given);
    if (separators.size() != 2) fail("tojson takes two separators");
    style.between_items = printed(c.run, separators[0]).bytes;
    style.after_key = printed(c.run, separators[1]).bytes;
  }
  return dumped(c.run, c.subject, style);
}

std::optional<double> subject_number(Call& c) {
  if (c.subject.is_undefined()) fail("{} cannot take {}", c.name, c.subject.described());
  if (c.subject.as_text() == nullptr) return c.subject.as_number();
  return number_in<double>(subject_text(c).bytes);
}

Value int_filter(Call& c) {
  if (const auto number = c.subject.as_integer()) return *number;
  if (c.subject.as_text() != nullptr) {
    if (const auto number = number_in<int64_t>(subject_text(c).bytes)) return *number;
  }
  const std::optional<double> number = subject_number(c);
  if (!number || !std::isfinite(*number)) return c.given[0].value_or(int64_t{0});
  if (std::abs(*number) >= 0x1p63) refuse("arithmetic beyond 64 bits");
  return static_cast<int64_t>(*number);
}

Value round_filter(Call& c) {
  const int64_t digits = c.integer(0, 0);
  const std::string method = c.optional(1) != nullptr ? c.text(1).bytes : "common";
  const std::optional<double> number = c.subject.as_number();
  if (!number) fail("round takes a number, not {}", c.subject.described());
  if (digits < 0 || digits > 30) refuse(fmt::format("a rounding to {} digits", digits));
  c.run.spend(32);
  if (method == "common") {
    if (c.subject.as_integer()) return *c.subject.as_integer();
    return number_in<double>(fmt::format("{:.{}f}", *number, digits)).value_or(*number);
  }
  const double scale = std::pow(10.0, digits);
  return (method == "ceil" ? std::ceil(*number * scale) : std::floor(*number * scale)) / scale;
}

Value default_filter(Call& c) {
  const bool is_missing = c.subject.is_undefined() || (c.flag(1) && !c.subject.is_true());
  return is_missing ? c.given[0].value_or(Text()) : c.subject;
}

template <Case wanted>
Value case_filter(Call& c) {
  return in_case(c.run, subject_text(c), wanted);
}

Value length_filter(Call& c) { return length_of(c.run, c.subject); }
Value escape_filter(Call& c) { return html_escaped(c.run, subject_text(c)); }

constexpr Builtin kFilters[] = {
    {"trim", "chars",
     [](Call& c) {
       return Value(stripped(c.run, subject_text(c), c.optional_text(0), Ends::both));
     }},
    {"string", "", [](Call& c) { return Value(subject_text(c)); }},
    {"safe", "",
     [](Call& c) {
       Text text = subject_text(c);
       text.is_markup = true;
       return Value(std::move(text));
     }},
    {"escape", "", escape_filter},
    {"e", "", escape_filter},
    {"lower", "", case_filter<Case::lower>},
    {"upper", "", case_filter<Case::upper>},
    {"capitalize", "", case_filter<Case::capitalized>},
    {"title", "", case_filter<Case::word_starts>},
    {"replace", "old new count",
     [](Call& c) {
       Text text = replaced(c.run, subject_text(c), printed(c.run, c.required(0)),
                            printed(c.run, c.required(1)), c.integer(2, -1));
       text.is_markup = false;
       return Value(std::move(text));
     }},
    {"indent", "width first blank", indent_filter},
    {"format", "*",
     [](Call& c) {
       const Value values = Value::list(std::move(c.rest.listed), ListKind::tuple);
       return Value(percent_format(c.run, subject_text(c), values));
     }},
    {"tojson", "ensure_ascii indent separators sort_keys", tojson_filter},
    {"default", "default_value boolean", default_filter},
    {"d", "default_value boolean", default_filter},
    {"length", "", length_filter},
    {"count", "", length_filter},
    {"list", "", [](Call& c) { return Value::list(subject_items(c)); }},
    {"items", "",
     [](Call& c) {
       return generator(c.subject.is_undefined() ? subject_items(c) : subject_pairs(c));
     }},
    {"first", "", first_filter},
    {"last", "", last_filter},
    {"reverse", "", reverse_filter},
    {"join", "d attribute", join_filter},
    {"map", "*", map_filter},
    {"select", "*", select_filter<true, false>},
    {"reject", "*", select_filter<false, false>},
    {"selectattr", "*", select_filter<true, true>},
    {"rejectattr", "*", select_filter<false, true>},
    {"sort", "reverse case_sensitive attribute", sort_filter},
    {"dictsort", "case_sensitive by reverse", dictsort_filter},
    {"unique", "case_sensitive attribute", unique_filter},
    {"min", "case_sensitive attribute", extreme_filter<false>},
    {"max", "case_sensitive attribute", extreme_filter<true>},
    {"sum", "attribute start", sum_filter},
    {"int", "default", int_filter},
    {"float", "default",
     [](Call& c) {
       const std::optional<double> number = subject_number(c);
       return number ? Value(*number) : c.given[0].value_or(0.0);
     }},
    {"round", "precision method", round_filter},
    {"abs", "",
     [](Call& c) {
       const int64_t sign = is_less(c.run, c.subject, int64_t{0}) ? -1 : 1;
       return operate(c.run, Operator::multiply, c.subject, sign);
     }},
};

}  // namespace

const Builtin* find_filter(std::string_view name) { return find_builtin(kFilters, name); }

}  // namespace bevatron::jinja
