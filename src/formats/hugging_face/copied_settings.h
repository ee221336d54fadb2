#pragma once

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "checkpoint/tokenizer_copy.h"

// Changes to the JSON files among a tokenizer's.

namespace bevatron::hugging_face {

/// An empty object if there is no such file.
inline Json copied_settings(const TokenizerCopy& copy, const std::string& name) {
  const auto file = copy.files.find(name);
  if (file == copy.files.end()) return Json::object();
  Json settings = parse_json(decode_text(file->second, name), name);
  if (!settings.is_object()) fail("the tokenizer's {} is not a JSON object; mend it", name);
  return settings;
}

/// A file that `edit` leaves as it was keeps its bytes.
template <class Edit>
void edit_json(TokenizerCopy& copy, const std::string& name, const Edit& edit) {
  const Json before = copied_settings(copy, name);
  Json settings = before;
  edit(settings);
  if (settings != before) copy.files[name] = settings.dump(2) + '\n';
}

/// `listed` is null, an id or a list of ids.
inline void add_stop_id(Json& listed, int32_t id) {
  if (listed.is_null() || listed == id) {
    listed = id;
    return;
  }
  if (!listed.is_array()) listed = Json::array({listed});
  if (std::find(listed.begin(), listed.end(), id) == listed.end()) listed.push_back(id);
}

}  // namespace bevatron::hugging_face
