#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "formats/torch/byte_cursor.h"

// Reads pickles as inert data. Where Python would import a name or call it, this only notes the
// name and the arguments, so no file can make anything run.

namespace bevatron {

inline constexpr size_t kMaxPickleValues = size_t{1} << 23;
inline constexpr size_t kMaxPickleNesting = 256;

/// A node of a graph that may have cycles, so code that walks it must bound its steps.
struct PickleValue {
  enum class Kind {
    none,
    boolean,
    integer,
    huge_integer,  ///< Beyond 64 bits; `text` holds its bytes.
    real,
    text,      ///< str or bytes
    sequence,  ///< tuple, list or set
    dict,
    name,        ///< A class or function: `text` is "module.name".
    object,      ///< `maker` called with `arguments`, and then given `state` and any contents.
    persistent,  ///< A reference to something outside the pickle: `arguments` is its id.
  };

  Kind kind = Kind::none;
  int64_t integer = 0;
  double real = 0;
  std::string text;
  std::vector<const PickleValue*> items;
  std::vector<std::pair<const PickleValue*, const PickleValue*>> entries;
  const PickleValue* maker = nullptr;
  const PickleValue* arguments = nullptr;
  const PickleValue* state = nullptr;

  /// A dict's entry or an object's attribute. Null if it is absent or None.
  const PickleValue* find(std::string_view key) const;
  bool made_by(std::string_view name) const { return maker != nullptr && maker->text == name; }
  /// The numbers in a tuple, list or torch.Size; nothing for any other value.
  std::optional<std::vector<int64_t>> integers() const;
};

/// Owns the values of one pickle.
class Pickle {
 public:
  /// Consumes one pickle. Anything malformed, or past the limits above, is an Error.
  explicit Pickle(ByteCursor& bytes);
  Pickle(Pickle&&) noexcept = default;
  Pickle& operator=(Pickle&&) noexcept = default;

  const PickleValue& root() const { return *root_; }
  const std::deque<PickleValue>& values() const { return values_; }

 private:
  std::deque<PickleValue> values_;
  const PickleValue* root_ = nullptr;
};

/// Checked reading of a dict's entries or an object's attributes. None counts as absent.
class PickleFields {
 public:
  PickleFields(const PickleValue& value, std::string origin)
      : value_(&value), origin_(std::move(origin)) {}

  const PickleValue& value() const { return *value_; }
  const std::string& origin() const { return origin_; }
  bool has(std::string_view key) const { return value_->find(key) != nullptr; }
  PickleFields operator[](std::string_view key) const;

  /// For bool, int64_t, double, std::string and std::vector<int64_t>.
  template <class T>
  T get(std::string_view key) const;
  template <class T>
  T get(std::string_view key, const T& fallback) const {
    return has(key) ? get<T>(key) : fallback;
  }

 private:
  const PickleValue* value_;
  std::string origin_;
};

}  // namespace bevatron
