#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/json.h"

// Checked reading of JSON, without the JSON library's slow header.

namespace bevatron {

/// A value inside a document. A wrong type or a missing member is an Error that names the file
/// and the path to the value.
class JsonField {
 public:
  static JsonField parse(std::string_view text, const std::string& origin);
  static JsonField read(const Path& file, int64_t max_bytes = kMaxSettingsBytes);

  /// Nothing if the member is absent or null.
  std::optional<JsonField> find(std::string_view key) const;
  JsonField operator[](std::string_view key) const;
  /// Whether the member is there, even as null.
  bool has(std::string_view key) const;
  std::vector<std::pair<std::string, JsonField>> members() const;
  bool is_list() const;
  std::vector<JsonField> items() const;

  /// For bool, int, int64_t, uint64_t, double and std::string.
  template <class T>
  T as() const;
  template <class T>
  T get(std::string_view key, const T& fallback) const {
    const auto field = find(key);
    return field ? field->template as<T>() : fallback;
  }
  int64_t integer_in(int64_t least, int64_t most) const;

  /// Refuses any member but those, unless it is null. What it asks for would be silently left out.
  void expect_only(const std::vector<std::string_view>& known) const;

  /// Fails with "FILE: PATH is VALUE, but `requirement`".
  [[noreturn]] void refuse(std::string_view requirement) const;

 private:
  JsonField(std::shared_ptr<const Json> value, std::string origin, std::string path)
      : value_(std::move(value)), origin_(std::move(origin)), path_(std::move(path)) {}
  JsonField child(const Json& value, std::string_view step) const;

  std::shared_ptr<const Json> value_;
  std::string origin_;
  std::string path_;
};

template <>
bool JsonField::as() const;
template <>
int JsonField::as() const;
template <>
int64_t JsonField::as() const;
template <>
uint64_t JsonField::as() const;
template <>
double JsonField::as() const;
template <>
std::string JsonField::as() const;

}  // namespace bevatron
