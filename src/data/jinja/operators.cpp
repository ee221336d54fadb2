#include "data/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "data/jinja/builtins.h"
#include "data/jinja/printing.h"
#include "data/jinja/strings.h"

namespace bevatron::jinja {
namespace {

using enum Operator;

[[noreturn]] void fail_operands(std::string_view verb, const Value& left, const Value& right) {
  fail("cannot {} {} and {}", verb, left.described(), right.described());
}

int64_t without_overflow(bool overflows, const int64_t& result) {
  if (overflows) refuse("arithmetic beyond 64 bits");
  return result;
}

int64_t integer_power(int64_t base, int64_t exponent) {
  if (base >= -1 && base <= 1) return exponent == 0 ? 1 : exponent % 2 == 0 ? base * base : base;
  int64_t result = 1;
  for (; exponent > 0; --exponent) {
    result = without_overflow(__builtin_mul_overflow(result, base, &result), result);
  }
  return result;
}

int64_t integer_result(Operator op, int64_t a, int64_t b) {
  int64_t result = 0;
  if (op == add) return without_overflow(__builtin_add_overflow(a, b, &result), result);
  if (op == subtract) return without_overflow(__builtin_sub_overflow(a, b, &result), result);
  if (op == multiply) return without_overflow(__builtin_mul_overflow(a, b, &result), result);
  if (op == power) return integer_power(a, b);
  if (b == -1) return op == modulo ? 0 : integer_result(subtract, 0, a);
  const bool rounds_up = a % b != 0 && (a < 0) != (b < 0);
  if (op == modulo) return rounds_up ? a % b + b : a % b;
  return rounds_up ? a / b - 1 : a / b;
}

double float_result(Operator op, double a, double b) {
  if (op == add) return a + b;
  if (op == subtract) return a - b;
  if (op == multiply) return a * b;
  if (op == divide) return a / b;
  if (op == power) return std::pow(a, b);
  double rest = std::fmod(a, b);
  if (rest != 0 && (rest < 0) != (b < 0)) rest += b;
  return op == modulo ? std::copysign(rest, b) : std::round((a - rest) / b);
}

bool is_sequence(const List* list) { return list != nullptr && list->kind <= ListKind::tuple; }

Value sum_of(Run& run, const Value& left, const Value& right) {
  const Text* first = left.as_text();
  const Text* second = right.as_text();
  if (first != nullptr && second != nullptr) {
    Text sum{.is_markup = first->is_markup || second->is_markup};
    sum.bytes.reserve(first->bytes.size() + second->bytes.size());
    for (const Text* part : {first, second}) {
      sum.is_markup ? run.append(sum, html_escaped(run, *part)) : run.append(sum, *part);
    }
    return sum;
  }
  const List* head = left.as_list();
  const List* tail = right.as_list();
  if (!is_sequence(head) || tail == nullptr || tail->kind != head->kind) {
    fail_operands("add", left, right);
  }
  run.spend(head->items.size() + tail->items.size());
  std::vector<Value> items = head->items;
  items.insert(items.end(), tail->items.begin(), tail->items.end());
  return Value::list(std::move(items), head->kind);
}

Value repeated(Run& run, const Value& value, const Value& times) {
  const std::optional<int64_t> count = times.as_integer();
  if (const Text* text = value.as_text(); text != nullptr && count) {
    Text result{.is_markup = text->is_markup};
    for (int64_t done = 0; done < *count; ++done) run.append(result, *text);
    return result;
  }
  const List* list = value.as_list();
  if (!is_sequence(list) || !count) fail_operands("multiply", value, times);
  std::vector<Value> items;
  for (int64_t done = 0; done < *count; ++done) {
    run.spend(1 + 2 * list->items.size());
    items.insert(items.end(), list->items.begin(), list->items.end());
  }
  return Value::list(std::move(items), list->kind);
}

Value arithmetic(Run& run, Operator op, const Value& left, const Value& right) {
  const std::optional<double> a = left.as_number();
  const std::optional<double> b = right.as_number();
  if (a && b) {
    const bool divides = op == divide || op == floor_divide || op == modulo;
    if ((divides && *b == 0) || (op == power && *a == 0 && *b < 0)) fail("division by zero");
    const bool stays_whole =
        left.as_integer() && right.as_integer() && op != divide && (op != power || *b >= 0);
    if (stays_whole) return integer_result(op, *left.as_integer(), *right.as_integer());
    return float_result(op, *a, *b);
  }
  if (op == add) return sum_of(run, left, right);
  if (op == multiply) return a ? repeated(run, right, left) : repeated(run, left, right);
  if (op == modulo && left.as_text() != nullptr) return percent_format(run, *left.as_text(), right);
  fail_operands("do arithmetic on", left, right);
}

bool holds(Run& run, const Value& whole, const Value& part) {
  if (const Text* text = whole.as_text()) {
    if (part.as_text() == nullptr) fail("cannot look for {} in a string", part.described());
    return find_text(run, text->bytes, part.as_text()->bytes) != std::string::npos;
  }
  if (const Dict* dict = whole.as_dict()) return find_entry(run, dict->entries, part) != nullptr;
  const auto matches = [&](const Value& item) { return is_equal(run, item, part); };
  if (is_sequence(whole.as_list())) return std::ranges::any_of(whole.as_list()->items, matches);
  return std::ranges::any_of(items_of(run, whole), matches);
}

/// The places that a slice takes of a sequence.
struct Places {
  int64_t first;
  int64_t count;
  int64_t step;
};

Places places_of(int64_t size, const Value& start, const Value& stop, const Value& stride) {
  const auto bound = [&](const Value& value, int64_t fallback, int64_t low, int64_t high) {
    if (value.is_none()) return fallback;
    const std::optional<int64_t> place = value.as_integer();
    if (!place) fail("a slice takes whole numbers, not {}", value.described());
    return std::clamp(*place < 0 ? *place + size : *place, low, high);
  };
  if (!stride.is_none() && stride.as_integer().value_or(0) == 0) {
    fail("a slice's step is a whole number other than 0");
  }
  const int64_t step = std::clamp(stride.as_integer().value_or(1), -size - 1, size + 1);
  const int64_t low = step > 0 ? 0 : -1;
  const int64_t high = low + size;
  const int64_t first = bound(start, step > 0 ? low : high, low, high);
  const int64_t distance = bound(stop, step > 0 ? high : low, low, high) - first;
  return {first, std::max<int64_t>((distance + step + (step > 0 ? -1 : 1)) / step, 0), step};
}

std::optional<size_t> place_of(const Value& key, size_t size) {
  const int64_t place =
      *key.as_integer() + (*key.as_integer() < 0 ? static_cast<int64_t>(size) : 0);
  if (place < 0 || static_cast<size_t>(place) >= size) return std::nullopt;
  return place;
}

bool is_hashable(const Value& key) {
  return key.as_dict() == nullptr &&
         (key.as_list() == nullptr || key.as_list()->kind != ListKind::list);
}

}  // namespace

bool is_equal(Run& run, const Value& left, const Value& right) {
  run.spend(1);
  if (const Text *a = left.as_text(), *b = right.as_text(); a != nullptr && b != nullptr) {
    if (a->bytes.size() == b->bytes.size()) run.spend_bytes(a->bytes.size());
    return a->bytes == b->bytes;
  }
  if (left.as_integer() && right.as_integer()) return left.as_integer() == right.as_integer();
  if (left.as_number()) return left.as_number() == right.as_number();
  if (const List *a = left.as_list(), *b = right.as_list(); a != nullptr && b != nullptr) {
    const auto same = [&](const Value& x, const Value& y) { return is_equal(run, x, y); };
    return a->kind == b->kind && std::ranges::equal(a->items, b->items, same);
  }
  if (const Dict *a = left.as_dict(), *b = right.as_dict(); a != nullptr && b != nullptr) {
    const auto is_shared = [&](const auto& entry) {
      const Value* other = find_entry(run, b->entries, entry.first);
      return other != nullptr && is_equal(run, entry.second, *other);
    };
    return a->entries.size() == b->entries.size() && std::ranges::all_of(a->entries, is_shared);
  }
  if (left.as_object() != nullptr) return left.as_object() == right.as_object();
  return (left.is_none() && right.is_none()) || (left.is_undefined() && right.is_undefined());
}

bool is_less(Run& run, const Value& left, const Value& right) {
  run.spend(1);
  if (left.as_integer() && right.as_integer()) return *left.as_integer() < *right.as_integer();
  if (left.as_number() && right.as_number()) return *left.as_number() < *right.as_number();
  if (const Text *a = left.as_text(), *b = right.as_text(); a != nullptr && b != nullptr) {
    run.spend_bytes(std::min(a->bytes.size(), b->bytes.size()));
    return a->bytes < b->bytes;
  }
  const List* a = left.as_list();
  const List* b = right.as_list();
  if (!is_sequence(a) || b == nullptr || a->kind != b->kind) fail_operands("order", left, right);
  const auto [x, y] = std::ranges::mismatch(
      a->items, b->items, [&](const Value& p, const Value& q) { return is_equal(run, p, q); });
  return y != b->items.end() && (x == a->items.end() || is_less(run, *x, *y));
}

Value operate(Run& run, Operator op, const Value& left, const Value& right) {
  switch (op) {
    case concatenate: {
      Text text;
      print(run, left, text);
      print(run, right, text);
      return text;
    }
    case equal: return is_equal(run, left, right);
    case not_equal: return !is_equal(run, left, right);
    case less: return is_less(run, left, right);
    case less_or_equal: return is_less(run, left, right) || is_equal(run, left, right);
    case greater: return is_less(run, right, left);
    case greater_or_equal: return is_less(run, right, left) || is_equal(run, left, right);
    case in: return holds(run, right, left);
    case not_in: return !holds(run, right, left);
    default: return arithmetic(run, op, left, right);
  }
}

std::vector<Value> items_of(Run& run, const Value& value) {
  std::vector<Value> items;
  if (const List* list = value.as_list()) {
    run.spend(list->items.size());
    items.assign(list->items.begin() + static_cast<ptrdiff_t>(list->consumed), list->items.end());
    if (list->kind == ListKind::generator) list->consumed = list->items.size();
  } else if (const Dict* dict = value.as_dict()) {
    run.spend(dict->entries.size());
    for (const auto& entry : dict->entries) items.push_back(entry.first);
  } else if (const Text* text = value.as_text()) {
    const std::vector<size_t> offsets = characters_of(run, *text);
    for (size_t at = 0; at + 1 < offsets.size(); ++at) {
      run.spend(3);
      items.emplace_back(run.slice(*text, offsets[at], offsets[at + 1]));
    }
  } else if (!value.is_undefined()) {
    fail("cannot go through {}", value.described());
  }
  return items;
}

int64_t length_of(Run& run, const Value& value) {
  if (const Text* text = value.as_text()) {
    run.spend(*text);
    return std::ranges::count_if(text->bytes, [](char byte) { return (byte & 0xC0) != 0x80; });
  }
  if (const List* list = value.as_list(); list != nullptr && list->kind != ListKind::generator) {
    return std::ssize(list->items);
  }
  if (const Dict* dict = value.as_dict()) return std::ssize(dict->entries);
  if (!value.is_undefined()) fail("{} has no length", value.described());
  return 0;
}

const Value* find_entry(Run& run, const Entries& entries, std::string_view key) {
  run.spend(entries.size() * (8 + key.size()) / 64);
  for (const auto& [name, value] : entries) {
    if (name.as_text() != nullptr && name.as_text()->bytes == key) return &value;
  }
  return nullptr;
}

const Value* find_entry(Run& run, const Entries& entries, const Value& key) {
  if (const Text* text = key.as_text())
    return find_entry(run, entries, std::string_view(text->bytes));
  if (!is_hashable(key)) fail("{} cannot be a dict's key", key.described());
  for (const auto& [name, value] : entries) {
    if (is_equal(run, name, key)) return &value;
  }
  return nullptr;
}

void set_entry(Run& run, Entries& entries, Value key, Value value) {
  run.spend(2);
  if (const Value* place = find_entry(run, entries, key)) {
    *const_cast<Value*>(place) = std::move(value);
  } else {
    entries.emplace_back(std::move(key), std::move(value));
  }
}

Value attribute_of(Run& run, const Value& value, std::string_view name) {
  if (value.is_undefined()) fail("cannot take a part of {}", value.described());
  if (Object* object = value.as_object()) return object->attribute(run, name);
  if (std::optional<Value> method = method_of(run, value, name)) return *std::move(method);
  const Dict* dict = value.as_dict();
  const Value* entry = dict != nullptr ? find_entry(run, dict->entries, name) : nullptr;
  return entry != nullptr ? *entry : Value();
}

Value item_of(Run& run, const Value& value, const Value& key) {
  if (const Dict* dict = value.as_dict(); dict != nullptr && is_hashable(key)) {
    if (const Value* entry = find_entry(run, dict->entries, key)) return *entry;
  }
  if (key.as_text() != nullptr || value.is_undefined()) {
    return attribute_of(run, value, key.as_text() != nullptr ? key.as_text()->bytes : "");
  }
  if (!key.as_integer()) return {};
  if (const List* list = value.as_list(); list != nullptr && list->has_indices()) {
    if (const auto at = place_of(key, list->items.size())) return list->items[*at];
  } else if (const Text* text = value.as_text()) {
    const std::vector<size_t> offsets = characters_of(run, *text);
    if (const auto at = place_of(key, offsets.size() - 1)) {
      return run.slice(*text, offsets[*at], offsets[*at + 1]);
    }
  }
  return {};
}

Value slice_of(Run& run, const Value& value, const Value& start, const Value& stop,
               const Value& step) {
  if (const Text* text = value.as_text()) {
    const std::vector<size_t> offsets = characters_of(run, *text);
    const auto [first, count, stride] = places_of(std::ssize(offsets) - 1, start, stop, step);
    if (stride == 1) return run.slice(*text, offsets[first], offsets[first + count]);
    Text part;
    for (int64_t at = first, left = count; left > 0; --left, at += stride) {
      part.append(run.slice(*text, offsets[at], offsets[at + 1]));
    }
    return part;
  }
  const List* list = value.as_list();
  if (list == nullptr || !list->has_indices()) fail("cannot slice {}", value.described());
  const auto [first, count, stride] = places_of(std::ssize(list->items), start, stop, step);
  run.spend(count);
  std::vector<Value> items;
  items.reserve(count);
  for (int64_t at = 0; at < count; ++at) items.push_back(list->items[first + at * stride]);
  return Value::list(std::move(items), list->kind);
}

}  // namespace bevatron::jinja
