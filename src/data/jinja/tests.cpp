// What may follow `is`.

#include "data/jinja/builtins.h"
#include "data/jinja/operators.h"
#include "data/jinja/printing.h"

namespace bevatron::jinja {
namespace {

template <Operator op>
Value comparison_test(Call& c) {
  return operate(c.run, op, c.subject, c.required(0));
}

Value leaves_rest(Call& c, const Value& divisor, int64_t rest) {
  return is_equal(c.run, operate(c.run, Operator::modulo, c.subject, divisor), rest);
}

/// Jinja's undefined value has a length and items, so it passes for a collection.
bool is_collection(const Value& value) {
  return value.as_text() != nullptr || value.as_dict() != nullptr || value.is_undefined();
}

Value is_same(Call& c) {
  const Value& a = c.subject;
  const Value& b = c.required(0);
  if (a.as_list() != nullptr) return a.as_list() == b.as_list();
  if (a.as_dict() != nullptr) return a.as_dict() == b.as_dict();
  return (a.as_bool() == nullptr) == (b.as_bool() == nullptr) &&
         (a.as_float() == nullptr) == (b.as_float() == nullptr) && !a.is_undefined() &&
         is_equal(c.run, a, b);
}

/// For `lower` and `upper`, which call the string's method.
Value case_test(Call& c) {
  const Value method = attribute_of(c.run, printed(c.run, c.subject), fmt::format("is{}", c.name));
  return method.as_object()->call(c.run, {});
}

using enum Operator;

constexpr Builtin kTests[] = {
    {"defined", "", [](Call& c) { return Value(!c.subject.is_undefined()); }},
    {"undefined", "", [](Call& c) { return Value(c.subject.is_undefined()); }},
    {"none", "", [](Call& c) { return Value(c.subject.is_none()); }},
    {"boolean", "", [](Call& c) { return Value(c.subject.as_bool() != nullptr); }},
    {"true", "",
     [](Call& c) { return Value(c.subject.as_bool() != nullptr && c.subject.is_true()); }},
    {"false", "",
     [](Call& c) { return Value(c.subject.as_bool() != nullptr && !c.subject.is_true()); }},
    {"integer", "",
     [](Call& c) { return Value(c.subject.as_integer() && c.subject.as_bool() == nullptr); }},
    {"float", "", [](Call& c) { return Value(c.subject.as_float() != nullptr); }},
    {"number", "", [](Call& c) { return Value(c.subject.as_number().has_value()); }},
    {"string", "", [](Call& c) { return Value(c.subject.as_text() != nullptr); }},
    {"mapping", "", [](Call& c) { return Value(c.subject.as_dict() != nullptr); }},
    {"iterable", "",
     [](Call& c) { return Value(is_collection(c.subject) || c.subject.as_list() != nullptr); }},
    {"sequence", "",
     [](Call& c) {
       const List* list = c.subject.as_list();
       return Value(is_collection(c.subject) || (list != nullptr && list->has_indices()));
     }},
    {"callable", "",
     [](Call& c) {
       const Object* object = c.subject.as_object();
       return Value(c.subject.is_undefined() || (object != nullptr && object->is_callable()));
     }},
    {"lower", "", case_test},
    {"upper", "", case_test},
    {"odd", "", [](Call& c) { return leaves_rest(c, int64_t{2}, 1); }},
    {"even", "", [](Call& c) { return leaves_rest(c, int64_t{2}, 0); }},
    {"divisibleby", "num", [](Call& c) { return leaves_rest(c, c.required(0), 0); }},
    {"sameas", "other", is_same},
    {"in", "seq", comparison_test<in>},
    {"==", "b", comparison_test<equal>},
    {"eq", "b", comparison_test<equal>},
    {"equalto", "b", comparison_test<equal>},
    {"!=", "b", comparison_test<not_equal>},
    {"ne", "b", comparison_test<not_equal>},
    {"<", "b", comparison_test<less>},
    {"lt", "b", comparison_test<less>},
    {"lessthan", "b", comparison_test<less>},
    {"<=", "b", comparison_test<less_or_equal>},
    {"le", "b", comparison_test<less_or_equal>},
    {">", "b", comparison_test<greater>},
    {"gt", "b", comparison_test<greater>},
    {"greaterthan", "b", comparison_test<greater>},
    {">=", "b", comparison_test<greater_or_equal>},
    {"ge", "b", comparison_test<greater_or_equal>},
};

}  // namespace

const Builtin* find_test(std::string_view name) { return find_builtin(kTests, name); }

}  // namespace bevatron::jinja
