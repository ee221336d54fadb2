#pragma once

#include <nlohmann/json.hpp>

#include <string>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "data/tokenizer.h"

// For the readers of tokenizers' JSON files.

namespace bevatron::json_reading {

/// An empty object if there is no such file.
inline Json read_settings(const Path& file, int64_t max_bytes = kMaxSettingsBytes) {
  if (!std::filesystem::exists(file)) return Json::object();
  Json settings = read_json_file(file, max_bytes);
  if (!settings.is_object()) fail("{} is not a JSON object; mend or remove it", file.string());
  return settings;
}

/// Runs `read`, and puts the file's name before any error.
template <class Read>
void reading(const Path& file, const Read& read) {
  try {
    read();
  } catch (const Error& error) {
    fail("{}: {}", file.string(), error.what());
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();
    fail("{} is not laid out as a tokenizer's file: {}", file.string(),
         what.substr(what.find("] ") + 2));
  }
}

/// Null if it is absent or null.
inline const Json* field(const Json& object, const char* name) {
  const auto found = object.find(name);
  return found == object.end() || found->is_null() ? nullptr : &*found;
}

template <class T>
T field_or(const Json& object, const char* name, const T& fallback) {
  const Json* value = field(object, name);
  return value != nullptr ? value->get<T>() : fallback;
}

inline std::string text_field(const Json& object, const char* name, const char* fallback = "") {
  return field_or<std::string>(object, name, fallback);
}

inline int32_t checked_id(const Json& id, std::string_view token) {
  constexpr int64_t kMaxId = (1 << 24) - 1;
  if (!id.is_number_integer() || id < 0 || id > kMaxId) {
    fail("{} has the id {}, not a whole number from 0 to {}; is it the right file?", excerpt(token),
         excerpt(id.dump()), kMaxId);
  }
  return id.get<int32_t>();
}

}  // namespace bevatron::json_reading
