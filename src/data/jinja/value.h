#pragma once

#include <concepts>
#include <cstdint>
#include <ctime>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/error.h"
#include "data/jinja/text.h"

// The values of a template. They behave as Python's do in Jinja's immutable sandbox.

namespace bevatron::jinja {

/// A template needs what this engine lacks, or has passed a limit. Jinja itself might run it.
class Refusal : public Error {
 public:
  using Error::Error;
};

[[noreturn]] void refuse(std::string_view what);

/// How deep lists and dicts may lie in one another.
inline constexpr int kMaxValueDepth = 200;

class Object;
struct List;
struct Dict;

struct Undefined {
  std::string_view name;  ///< For messages; it views the template.
};
struct None {};

enum class ListKind {
  list,
  tuple,
  range,
  view,       ///< Of a dict's keys, values or items: it has a length, but no indices.
  generator,  ///< What `map` and `select` give: always true, with no length, and read once.
};

class Value {
 public:
  // NOLINTBEGIN(google-explicit-constructor): these are the ways to spell a value.
  Value(Undefined missing = {}) : data_(missing) {}
  Value(None none) : data_(none) {}
  template <std::same_as<bool> Bool>
  Value(Bool truth) : data_(truth) {}
  Value(int64_t number) : data_(number) {}
  Value(double number) : data_(number) {}
  Value(Text text) : data_(std::make_shared<const Text>(std::move(text))) {}
  Value(std::string bytes) : Value(Text{std::move(bytes)}) {}
  Value(Object& object) : data_(&object) {}
  // NOLINTEND(google-explicit-constructor)

  /// Views `text`, so that threads share a template's literals without counting references.
  static Value borrow(const Text& text);
  static Value list(std::vector<Value> items, ListKind kind = ListKind::list);
  /// The keys must differ.
  static Value dict(std::vector<std::pair<Value, Value>> entries);

  bool is_undefined() const { return std::holds_alternative<Undefined>(data_); }
  bool is_none() const { return std::holds_alternative<None>(data_); }
  /// These give null, or nothing, for a value of another type.
  const bool* as_bool() const { return std::get_if<bool>(&data_); }
  const double* as_float() const { return std::get_if<double>(&data_); }
  std::optional<int64_t> as_integer() const;  ///< A bool is one too.
  std::optional<double> as_number() const;
  const Text* as_text() const { return held<Text>(); }
  const List* as_list() const { return held<List>(); }
  const Dict* as_dict() const { return held<Dict>(); }
  Object* as_object() const;

  bool is_true() const;
  int depth() const;
  /// "a string", or "'name', which is undefined"
  std::string described() const;

 private:
  template <class T>
  const T* held() const {
    const auto* pointer = std::get_if<std::shared_ptr<const T>>(&data_);
    return pointer != nullptr ? pointer->get() : nullptr;
  }

  std::variant<Undefined, None, bool, int64_t, double, std::shared_ptr<const Text>,
               std::shared_ptr<const List>, std::shared_ptr<const Dict>, Object*>
      data_;
};

using Entries = std::vector<std::pair<Value, Value>>;

struct List {
  std::vector<Value> items;
  ListKind kind;
  int depth;
  mutable size_t consumed = 0;  ///< Of a generator.

  bool has_indices() const { return kind <= ListKind::range; }
};

struct Dict {
  Entries entries;  ///< In the order of insertion.
  int depth;
};

struct Arguments {
  std::vector<Value> listed;
  Entries named;
};

class Run;

/// A macro, function, namespace or loop. The run owns these, so cycles among them leak nothing.
class Object {
 public:
  virtual ~Object() = default;

  virtual Value attribute(Run& run, std::string_view name);
  virtual void assign(Run& run, const Value& name, Value&& value);
  virtual bool is_callable() const { return false; }
  virtual Value call(Run& run, Arguments&& arguments);
};

/// One rendering: its objects, its clock, and the work that it may still do.
class Run {
 public:
  Run(int64_t steps, std::time_t now) : steps_(steps), steps_left_(steps), now_(now) {}

  /// A step is one expression, or about 32 bytes made or read. So steps bound memory too.
  void spend(size_t steps) {
    if (steps > static_cast<size_t>(steps_left_)) exhaust();
    steps_left_ -= static_cast<int64_t>(steps);
  }
  void spend_bytes(size_t bytes) { spend(1 + bytes / 32); }
  void spend(const Text& text) { spend(2 + text.bytes.size() / 32 + text.marks.size()); }
  /// Appends `more` to `text`, and pays for it.
  void append(Text& text, const Text& more) {
    spend(more);
    text.append(more);
  }
  Text slice(const Text& text, size_t begin, size_t end) {
    spend(2 + (end - begin) / 32 + text.marks.size());
    return text.slice(begin, end);
  }

  template <class T, class... Parts>
  T& make(Parts&&... parts) {
    spend(8);
    return static_cast<T&>(
        *objects_.emplace_back(std::make_unique<T>(std::forward<Parts>(parts)...)));
  }

  std::time_t now() const { return now_; }

 private:
  [[noreturn]] void exhaust() const;

  int64_t steps_;
  int64_t steps_left_;
  std::time_t now_;
  std::vector<std::unique_ptr<Object>> objects_;
};

}  // namespace bevatron::jinja
