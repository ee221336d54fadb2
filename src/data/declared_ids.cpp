#include "data/declared_ids.h"

#include <algorithm>

#include "data/tokenizers/json_reading.h"

namespace bevatron {
namespace {

void append_new_ids(std::span<const int32_t> ids, std::vector<int32_t>& list) {
  for (const int32_t id : ids) {
    if (std::ranges::count(list, id) == 0) list.push_back(id);
  }
}

/// A number or a list. Old files write -1 for none.
std::vector<int32_t> ids_under(const Json& settings, const char* key) {
  std::vector<int32_t> ids;
  const Json* given = json_reading::field(settings, key);
  if (given == nullptr) return ids;
  for (const Json& id : given->is_array() ? *given : Json::array({*given})) {
    if (!id.is_number_integer() || id >= 0) ids.push_back(json_reading::checked_id(id, key));
  }
  return ids;
}

void take_ids(const Json& settings, DeclaredIds& ids, std::vector<int32_t>& ends) {
  const auto take_first = [&](const char* key, std::optional<int32_t>& id) {
    const std::vector<int32_t> given = ids_under(settings, key);
    if (!id && !given.empty()) id = given.front();
  };
  take_first("bos_token_id", ids.bos);
  take_first("pad_token_id", ids.pad);
  append_new_ids(ids_under(settings, "eos_token_id"), ends);
  // An image model's settings hold those of its decoder.
  for (const char* part : {"text_config", "llm_config"}) {
    if (const Json* inner = json_reading::field(settings, part)) take_ids(*inner, ids, ends);
  }
}

}  // namespace

std::vector<int32_t> DeclaredIds::all_stops() const {
  std::vector<int32_t> all = ends;
  append_new_ids(stops, all);
  return all;
}

DeclaredIds read_declared_ids(const Path& folder) {
  DeclaredIds ids;
  const auto read = [&](const char* name, std::vector<int32_t>& ends) {
    const Json settings = json_reading::read_settings(folder / name);
    json_reading::reading(folder / name, [&] { take_ids(settings, ids, ends); });
  };
  read("config.json", ids.ends);
  read("generation_config.json", ids.stops);
  return ids;
}

DeclaredIds declared_ids_with(const DeclaredIds& model, const TokenizerSpec& spec,
                              const Tokenizer& tokenizer) {
  DeclaredIds own = is_folder(spec.kind) ? read_declared_ids(spec.model) : DeclaredIds();
  if (std::ranges::count(model.all_stops(), tokenizer.eod()) == 0) return own;
  DeclaredIds ids = model;
  if (!ids.bos) ids.bos = own.bos;
  if (!ids.pad) ids.pad = own.pad;
  append_new_ids(own.ends, ids.ends);
  append_new_ids(own.stops, ids.stops);
  return ids;
}

}  // namespace bevatron
