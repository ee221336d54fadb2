// How builtins take their arguments, and the global functions.

#include "data/jinja/builtins.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "base/json.h"
#include "base/text.h"
#include "data/jinja/operators.h"
#include "data/jinja/printing.h"

namespace bevatron::jinja {
namespace {

constexpr int64_t kMaxRange = 100'000;  // The sandbox's.
constexpr size_t kMaxRaisedBytes = 400;

class BoundBuiltin final : public Object {
 public:
  BoundBuiltin(const Builtin& builtin, Value subject)
      : builtin_(builtin), subject_(std::move(subject)) {}

  Value attribute(Run& run, std::string_view name) override {
    if (builtin_.name != "dict") return {};
    return method_of(run, Value::dict({}), name).value_or(Value());
  }
  bool is_callable() const override { return true; }
  Value call(Run& run, Arguments&& arguments) override {
    return builtin_(run, subject_, std::move(arguments));
  }

 private:
  const Builtin& builtin_;
  Value subject_;
};

class Namespace final : public Object {
 public:
  explicit Namespace(Entries entries) : entries_(std::move(entries)) {}

  Value attribute(Run& run, std::string_view name) override {
    const Value* value = find_entry(run, entries_, name);
    return value != nullptr ? *value : Value();
  }
  void assign(Run& run, const Value& name, Value&& value) override {
    set_entry(run, entries_, name, std::move(value));
  }

 private:
  Entries entries_;
};

/// What dict() and namespace() are given: a dict or a list of pairs, and named values.
Entries entries_given(Call& call) {
  Entries entries;
  if (call.rest.listed.size() > 1) fail("{} takes one dict or list of pairs", call.name);
  for (const Value& source : call.rest.listed) {
    const Dict* dict = source.as_dict();
    for (const Value& item :
         dict != nullptr ? pairs_of(call.run, *dict) : items_of(call.run, source)) {
      const std::vector<Value> pair = items_of(call.run, item);
      if (pair.size() != 2) fail("{} takes pairs", call.name);
      set_entry(call.run, entries, pair[0], pair[1]);
    }
  }
  for (auto& [key, value] : call.rest.named) set_entry(call.run, entries, key, std::move(value));
  return entries;
}

Value make_range(Call& call) {
  const bool has_start = call.given[1].has_value();
  const int64_t start = has_start ? call.integer(0, 0) : 0;
  const int64_t stop = call.integer(has_start ? 1 : 0, 0);
  const int64_t step = call.integer(2, 1);
  if (step == 0) fail("a range's step cannot be 0");
  std::vector<Value> items;
  for (int64_t at = start; step > 0 ? at < stop : at > stop;) {
    if (std::ssize(items) == kMaxRange) fail("a range has at most {} items", kMaxRange);
    call.run.spend(2);
    items.emplace_back(at);
    if (__builtin_add_overflow(at, step, &at)) break;
  }
  return Value::list(std::move(items), ListKind::range);
}

Value raise_exception(Call& call) {
  const std::string message = printed(call.run, call.required(0)).bytes;
  fail("it raises {}", json_quoted(message.substr(0, kMaxRaisedBytes)));
}

Value strftime_now(Call& call) {
  const std::time_t now = call.run.now();
  std::tm local{};
  localtime_r(&now, &local);
  // Python's datetime.now() has no time zone.
  std::string pattern;
  const std::string& given = call.text(0).bytes;
  for (size_t at = 0; at < given.size(); ++at) {
    const std::string_view field = std::string_view(given).substr(at, given[at] == '%' ? 2 : 1);
    if (field != "%z" && field != "%Z") pattern += field == "%f" ? "000000" : field;
    at += field.size() - 1;
  }
  std::array<char, 1024> text{};
  call.run.spend_bytes(text.size() + 8 * given.size());
  return std::string(text.data(), std::strftime(text.data(), text.size(), pattern.c_str(), &local));
}

constexpr Builtin kFunctions[] = {
    {"dict", "*", [](Call& c) { return Value::dict(entries_given(c)); }},
    {"namespace", "*", [](Call& c) { return Value(c.run.make<Namespace>(entries_given(c))); }},
    {"raise_exception", "message", raise_exception},
    {"range", "start stop step", make_range},
    {"strftime_now", "format", strftime_now},
    {"cycler", "*", [](Call&) -> Value { refuse("the function cycler"); }},
    {"joiner", "*", [](Call&) -> Value { refuse("the function joiner"); }},
    {"lipsum", "*", [](Call&) -> Value { refuse("the function lipsum"); }},
};

}  // namespace

const Value* Call::optional(size_t place) const {
  return given[place] && !given[place]->is_none() ? &*given[place] : nullptr;
}

const Value& Call::required(size_t place) const {
  if (!given[place]) fail("{} lacks an argument", name);
  return *given[place];
}

const Text* Call::optional_text(size_t place) const {
  return optional(place) != nullptr ? &text(place) : nullptr;
}

const Text& Call::text(size_t place) const {
  const Value& value = required(place);
  if (value.as_text() == nullptr) fail("{} takes a string, not {}", name, value.described());
  return *value.as_text();
}

int64_t Call::integer(size_t place, int64_t fallback) const {
  const Value* value = optional(place);
  if (value == nullptr) return fallback;
  if (!value->as_integer()) fail("{} takes a whole number, not {}", name, value->described());
  return *value->as_integer();
}

Value Builtin::operator()(Run& run, const Value& subject, Arguments arguments) const {
  Call call{run, name, subject};
  run.spend(1);
  if (parameters == "*") {
    call.rest = std::move(arguments);
    return body(call);
  }
  size_t taken = 0;
  for (const auto word : std::views::split(parameters, ' ')) {
    const size_t place = call.given.size();
    const Value* value =
        place < arguments.listed.size()
            ? &arguments.listed[place]
            : find_entry(run, arguments.named, std::string_view(word.begin(), word.end()));
    call.given.push_back(value != nullptr ? std::optional(*value) : std::nullopt);
    taken += value != nullptr ? 1 : 0;
  }
  if (taken < arguments.listed.size() + arguments.named.size()) {
    refuse(fmt::format("{} with other arguments than ({})", name, parameters));
  }
  return body(call);
}

const Builtin* find_builtin(std::span<const Builtin> table, std::string_view name) {
  const auto found = std::ranges::find(table, name, &Builtin::name);
  return found != table.end() ? &*found : nullptr;
}

const Builtin* find_function(std::string_view name) { return find_builtin(kFunctions, name); }

Value apply_filter(Run& run, const Builtin* filter, std::string_view name, const Value& subject,
                   Arguments arguments) {
  if (filter == nullptr) refuse("the filter or test " + excerpt(name));
  return (*filter)(run, subject, std::move(arguments));
}

Value bound(Run& run, const Builtin& builtin, Value subject) {
  return run.make<BoundBuiltin>(builtin, std::move(subject));
}

}  // namespace bevatron::jinja
