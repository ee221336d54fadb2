#include "data/declared_ids.h"

#include <algorithm>
#include <tuple>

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

/// Release 0.1.0 took no ids from the files that it copied, so they may hold anything.
DeclaredIds ids_beside(const TokenizerSpec& spec) {
  try {
    return is_folder(spec.kind) ? read_declared_ids(spec.model) : DeclaredIds();
  } catch (const Error&) {
    if (spec.kind != TokenizerKind::hugging_face) throw;
    return {};
  }
}

/// Whether the two differ at most in special and added tokens, which each class spells its own way.
bool share_vocabulary(const TokenizerSpec& first, const TokenizerSpec& spec,
                      const Tokenizer& tokenizer) {
  const auto sources = [](const TokenizerSpec& of) {
    return std::tie(of.kind, of.model, of.vocab_file, of.merge_file, of.null_vocab_size);
  };
  if (sources(first) == sources(spec)) return true;
  std::unique_ptr<Tokenizer> other;
  try {
    other = make_tokenizer(first);
  } catch (const Error&) {
    return false;  // That may be why another was named.
  }
  for (int32_t id = 0; id < std::max(other->vocab_size(), tokenizer.vocab_size()); ++id) {
    if (other->is_added(id) || tokenizer.is_added(id)) continue;
    if (other->decode({&id, 1}) != tokenizer.decode({&id, 1})) return false;
  }
  return true;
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
  const Path generation = folder / "generation_config.json";
  if (std::filesystem::exists(generation) &&
      is_generation_config(read_text_file(generation, kMaxSettingsBytes))) {
    read("generation_config.json", ids.stops);
  }
  return ids;
}

bool is_generation_config(std::string_view text) {
  try {
    return parse_json(text, "").is_object();
  } catch (const Error&) {
    return false;
  }
}

DeclaredIds declared_ids_with(const DeclaredIds& model,
                              const std::optional<TokenizerSpec>& model_spec,
                              const TokenizerSpec& spec, const Tokenizer& tokenizer) {
  DeclaredIds own = ids_beside(spec);
  if (model == DeclaredIds()) return own;
  const bool only_numbers =
      spec.kind == TokenizerKind::null && (!model_spec || model_spec->kind == TokenizerKind::null);
  const bool apply = only_numbers || std::ranges::count(model.all_stops(), tokenizer.eod()) > 0 ||
                     (model_spec && share_vocabulary(*model_spec, spec, tokenizer));
  if (!apply) return own;
  DeclaredIds ids = model;
  if (!ids.bos) ids.bos = own.bos;
  if (!ids.pad) ids.pad = own.pad;
  append_new_ids(own.ends, ids.ends);
  append_new_ids(own.stops, ids.stops);
  return ids;
}

}  // namespace bevatron
