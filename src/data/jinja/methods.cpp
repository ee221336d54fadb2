// The methods of strings, lists and dicts.

#include <unicode/uchar.h>

#include <algorithm>

#include "data/jinja/builtins.h"
#include "data/jinja/operators.h"
#include "data/jinja/printing.h"
#include "data/jinja/strings.h"
#include "data/tokenizers/spelling.h"

namespace bevatron::jinja {
namespace {

const Text& own_text(const Call& call) { return *call.subject.as_text(); }

template <Ends ends>
Value strip_method(Call& c) {
  return stripped(c.run, own_text(c), c.optional_text(0), ends);
}

template <Case wanted>
Value case_method(Call& c) {
  return in_case(c.run, own_text(c), wanted);
}

template <bool from_right>
Value split_method(Call& c) {
  return Value::list(
      split_text(c.run, own_text(c), c.optional_text(0), c.integer(1, -1), from_right));
}

template <bool from_right>
Value partition_method(Call& c) {
  std::vector<Value> parts = split_text(c.run, own_text(c), &c.text(0), 1, from_right);
  if (parts.size() == 2) {
    parts.insert(parts.begin() + 1, c.required(0));
  } else {
    parts.insert(from_right ? parts.begin() : parts.end(), 2, Value(Text()));
  }
  return Value::list(std::move(parts), ListKind::tuple);
}

/// The part of the string that the arguments `start` and `end` leave.
Value searched_part(Call& c) {
  if (!c.given[1] && !c.given[2]) return c.subject;
  return slice_of(c.run, c.subject, c.given[1].value_or(None()), c.given[2].value_or(None()),
                  None());
}

template <bool at_end>
Value affix_method(Call& c) {
  const Value part = searched_part(c);
  const auto matches = [&](const Value& affix) {
    if (affix.as_text() == nullptr) fail("{} takes strings, not {}", c.name, affix.described());
    c.run.spend(*affix.as_text());
    const std::string& bytes = part.as_text()->bytes;
    return at_end ? bytes.ends_with(affix.as_text()->bytes)
                  : bytes.starts_with(affix.as_text()->bytes);
  };
  const List* choices = c.required(0).as_list();
  if (choices == nullptr || choices->kind != ListKind::tuple) return matches(c.required(0));
  return std::ranges::any_of(choices->items, matches);
}

template <bool at_end>
Value remove_affix(Call& c) {
  const Text& text = own_text(c);
  const std::string& affix = c.text(0).bytes;
  const size_t size =
      (at_end ? text.bytes.ends_with(affix) : text.bytes.starts_with(affix)) ? affix.size() : 0;
  c.run.spend_bytes(size);
  return c.run.slice(text, at_end ? 0 : size, text.bytes.size() - (at_end ? size : 0));
}

template <bool from_right, bool must_find>
Value find_method(Call& c) {
  const Value part = searched_part(c);
  int64_t place = from_right ? length_of(c.run, part) : 0;
  if (!c.text(0).bytes.empty()) {
    const std::vector<Value> sides = split_text(c.run, *part.as_text(), &c.text(0), 1, from_right);
    if (sides.size() == 1 && must_find) fail("{} does not find its string", c.name);
    if (sides.size() == 1) return int64_t{-1};
    place = length_of(c.run, sides[0]);
  }
  if (c.optional(1) == nullptr) return place;
  return place + length_of(c.run, slice_of(c.run, c.subject, None(), *c.given[1], None()));
}

Value count_method(Call& c) {
  const Value part = searched_part(c);
  if (c.text(0).bytes.empty()) return length_of(c.run, part) + 1;
  return std::ssize(split_text(c.run, *part.as_text(), &c.text(0), -1)) - 1;
}

Value join_method(Call& c) {
  Text text;
  const std::vector<Value> items = items_of(c.run, c.required(0));
  for (const Value& item : items) {
    if (item.as_text() == nullptr) fail("join takes strings, not {}", item.described());
    if (&item != items.data()) c.run.append(text, own_text(c));
    c.run.append(text, *item.as_text());
  }
  return text;
}

/// Whether there are characters, and all are in the given Unicode categories.
template <uint32_t categories>
Value category_method(Call& c) {
  std::string_view rest = own_text(c).bytes;
  c.run.spend(rest.size() / 4);
  for (; !rest.empty(); rest.remove_prefix(first_character(rest).size)) {
    if ((U_GET_GC_MASK(first_character(rest).code_point) & categories) == 0) return false;
  }
  return c.subject.is_true();
}

template <Case wanted, Case other>
Value is_case_method(Call& c) {
  const Text& text = own_text(c);
  return in_case(c.run, text, wanted).bytes == text.bytes &&
         in_case(c.run, text, other).bytes != text.bytes;
}

Value lacking_method(Call& c) { refuse(fmt::format("the method {}", c.name)); }

constexpr Builtin kStringMethods[] = {
    {"strip", "chars", strip_method<Ends::both>},
    {"lstrip", "chars", strip_method<Ends::left>},
    {"rstrip", "chars", strip_method<Ends::right>},
    {"split", "sep maxsplit", split_method<false>},
    {"rsplit", "sep maxsplit", split_method<true>},
    {"splitlines", "keepends",
     [](Call& c) { return Value::list(split_lines(c.run, own_text(c), c.flag(0))); }},
    {"partition", "sep", partition_method<false>},
    {"rpartition", "sep", partition_method<true>},
    {"startswith", "prefix start end", affix_method<false>},
    {"endswith", "suffix start end", affix_method<true>},
    {"removeprefix", "prefix", remove_affix<false>},
    {"removesuffix", "suffix", remove_affix<true>},
    {"find", "sub start end", find_method<false, false>},
    {"rfind", "sub start end", find_method<true, false>},
    {"index", "sub start end", find_method<false, true>},
    {"rindex", "sub start end", find_method<true, true>},
    {"count", "sub start end", count_method},
    {"replace", "old new count",
     [](Call& c) {
       return Value(replaced(c.run, own_text(c), c.text(0), c.text(1), c.integer(2, -1)));
     }},
    {"join", "iterable", join_method},
    {"format", "*", [](Call& c) { return Value(brace_format(c.run, own_text(c), c.rest)); }},
    {"lower", "", case_method<Case::lower>},
    {"upper", "", case_method<Case::upper>},
    {"capitalize", "", case_method<Case::capitalized>},
    {"title", "", case_method<Case::title>},
    {"isalpha", "", category_method<U_GC_L_MASK>},
    {"isalnum", "", category_method<U_GC_L_MASK | U_GC_N_MASK>},
    {"isdigit", "", category_method<U_GC_ND_MASK>},
    {"isdecimal", "", category_method<U_GC_ND_MASK>},
    {"isnumeric", "", category_method<U_GC_N_MASK>},
    {"islower", "", is_case_method<Case::lower, Case::upper>},
    {"isupper", "", is_case_method<Case::upper, Case::lower>},
    {"isspace", "",
     [](Call& c) {
       return Value(c.subject.is_true() &&
                    stripped(c.run, own_text(c), nullptr, Ends::left).bytes.empty());
     }},
    {"casefold", "*", lacking_method},
    {"center", "*", lacking_method},
    {"encode", "*", lacking_method},
    {"ljust", "*", lacking_method},
    {"rjust", "*", lacking_method},
    {"translate", "*", lacking_method},
    {"zfill", "*", lacking_method},
};

constexpr Builtin kListMethods[] = {
    {"count", "value",
     [](Call& c) {
       return Value(std::ranges::count_if(c.subject.as_list()->items, [&](const Value& item) {
         return is_equal(c.run, item, c.required(0));
       }));
     }},
    {"index", "value",
     [](Call& c) {
       const std::vector<Value>& items = c.subject.as_list()->items;
       for (const Value& item : items) {
         if (is_equal(c.run, item, c.required(0))) return Value(&item - items.data());
       }
       fail("index does not find its value");
     }},
    {"copy", "", [](Call& c) { return c.subject; }},
};

constexpr Builtin kDictMethods[] = {
    {"get", "key default",
     [](Call& c) {
       const Value* value = find_entry(c.run, c.subject.as_dict()->entries, c.required(0));
       return value != nullptr ? *value : c.given[1].value_or(None());
     }},
    {"items", "",
     [](Call& c) { return Value::list(pairs_of(c.run, *c.subject.as_dict()), ListKind::view); }},
    {"keys", "", [](Call& c) { return Value::list(items_of(c.run, c.subject), ListKind::view); }},
    {"values", "",
     [](Call& c) {
       std::vector<Value> values;
       for (const auto& entry : c.subject.as_dict()->entries) values.push_back(entry.second);
       c.run.spend(2 * values.size());
       return Value::list(std::move(values), ListKind::view);
     }},
    {"copy", "", [](Call& c) { return c.subject; }},
    {"fromkeys", "keys value",
     [](Call& c) {
       Entries entries;
       for (const Value& key : items_of(c.run, c.required(0))) {
         set_entry(c.run, entries, key, c.given[1].value_or(None()));
       }
       return Value::dict(std::move(entries));
     }},
};

}  // namespace

std::optional<Value> method_of(Run& run, const Value& value, std::string_view name) {
  const Builtin* method = nullptr;
  if (value.as_dict() != nullptr) {
    for (const std::string_view changing : {"clear", "pop", "popitem", "setdefault", "update"}) {
      if (name == changing) return Value(Undefined{changing});
    }
    method = find_builtin(kDictMethods, name);
  } else if (value.as_text() != nullptr) {
    method = find_builtin(kStringMethods, name);
  } else if (value.as_list() != nullptr && value.as_list()->has_indices()) {
    method = find_builtin(kListMethods, name);
  }
  if (method == nullptr) return std::nullopt;
  return bound(run, *method, value);
}

std::vector<Value> pairs_of(Run& run, const Dict& dict) {
  run.spend(6 * dict.entries.size());
  std::vector<Value> pairs;
  pairs.reserve(dict.entries.size());
  for (const auto& [key, value] : dict.entries) {
    pairs.push_back(Value::list({key, value}, ListKind::tuple));
  }
  return pairs;
}

}  // namespace bevatron::jinja
