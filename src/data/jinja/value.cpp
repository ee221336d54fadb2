#include "data/jinja/value.h"

#include <algorithm>

#include "base/numbers.h"
#include "base/text.h"

namespace bevatron::jinja {
namespace {

int one_deeper(int depth) {
  if (depth < kMaxValueDepth) return depth + 1;
  fail<Refusal>("lists and dicts lie more than {} deep in one another", kMaxValueDepth);
}

}  // namespace

void refuse(std::string_view what) { fail<Refusal>("bevatron cannot run {}", what); }

Value Value::borrow(const Text& text) {
  Value value;
  value.data_ = std::shared_ptr<const Text>(std::shared_ptr<void>(), &text);
  return value;
}

Value Value::list(std::vector<Value> items, ListKind kind) {
  int depth = 0;
  for (const Value& item : items) depth = std::max(depth, item.depth());
  Value value;
  value.data_ = std::make_shared<const List>(List{std::move(items), kind, one_deeper(depth)});
  return value;
}

Value Value::dict(Entries entries) {
  int depth = 0;
  for (const auto& [key, item] : entries) depth = std::max({depth, key.depth(), item.depth()});
  Value value;
  value.data_ = std::make_shared<const Dict>(Dict{std::move(entries), one_deeper(depth)});
  return value;
}

std::optional<int64_t> Value::as_integer() const {
  if (const auto* number = std::get_if<int64_t>(&data_)) return *number;
  if (const bool* truth = as_bool()) return *truth ? 1 : 0;
  return std::nullopt;
}

std::optional<double> Value::as_number() const {
  if (const auto number = as_integer()) return static_cast<double>(*number);
  if (const double* number = as_float()) return *number;
  return std::nullopt;
}

Object* Value::as_object() const {
  const auto* object = std::get_if<Object*>(&data_);
  return object != nullptr ? *object : nullptr;
}

bool Value::is_true() const {
  if (const auto number = as_number()) return *number != 0;
  if (const Text* text = as_text()) return !text->bytes.empty();
  if (const List* list = as_list())
    return !list->items.empty() || list->kind == ListKind::generator;
  if (const Dict* dict = as_dict()) return !dict->entries.empty();
  return as_object() != nullptr;
}

int Value::depth() const {
  if (const List* list = as_list()) return list->depth;
  return as_dict() != nullptr ? as_dict()->depth : 0;
}

std::string Value::described() const {
  if (const auto* missing = std::get_if<Undefined>(&data_)) {
    return missing->name.empty() ? "an undefined value"
                                 : excerpt(missing->name) + ", which is undefined";
  }
  if (is_none()) return "none";
  if (as_number()) return as_bool() != nullptr ? "a truth value" : "a number";
  if (as_text() != nullptr) return "a string";
  if (const List* list = as_list()) return list->has_indices() ? "a list" : "an iterator";
  return as_dict() != nullptr ? "a dict" : "a function, loop or namespace";
}

Value Object::attribute(Run& /*run*/, std::string_view /*name*/) { return {}; }

void Object::assign(Run& /*run*/, const Value& /*name*/, Value&& /*value*/) {
  fail("only a namespace's attributes can be set");
}

Value Object::call(Run& /*run*/, Arguments&& /*arguments*/) {
  fail("a loop or a namespace cannot be called");
}

void Run::exhaust() const {
  fail<Refusal>("it takes more than {} steps, the limit for this conversation",
                format_count(steps_));
}

}  // namespace bevatron::jinja
