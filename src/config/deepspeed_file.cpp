#include "config/deepspeed_file.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <set>

#include "base/json.h"
#include "base/text.h"
#include "config/deepspeed_keys.h"
#include "config/flags/words.h"

namespace bevatron {
namespace {

constexpr int64_t kMaxFileBytes = 1 << 20;

/// A value as it would be typed after a flag. Sizes are often written as 5e8, which is whole.
std::string as_word(const Json& value) {
  if (value.is_string()) return value.get<std::string>();
  if (value.is_number_float()) {
    const auto number = value.get<double>();
    if (number == std::floor(number) && std::abs(number) <= kMaxCount) {
      return fmt::format("{:.0f}", number);
    }
  }
  return value.dump();
}

/// DeepSpeed's reader allows comments and a comma before a closing bracket. They become spaces, so
/// that an error keeps its line and column.
std::string as_strict_json(std::string text) {
  size_t last_token = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const std::string_view rest = std::string_view(text).substr(at);
    if (rest.starts_with('#') || rest.starts_with("//") || rest.starts_with("/*")) {
      const std::string_view closer = rest.starts_with("/*") ? "*/" : "\n";
      const size_t end = std::min(text.find(closer, at + 1), text.size()) + closer.size();
      for (; at < std::min(end, text.size()); ++at) text[at] = text[at] == '\n' ? '\n' : ' ';
      --at;
    } else if (rest.starts_with('"')) {
      last_token = at;
      at += first_lexeme_size(rest) - 1;
    } else if (std::isspace(static_cast<unsigned char>(text[at])) == 0) {
      if ((text[at] == '}' || text[at] == ']') && text[last_token] == ',') text[last_token] = ' ';
      last_token = at;
    }
  }
  return text;
}

/// A parser keeps only the last of two equal keys, which would hide a forgotten line.
std::vector<std::string> repeated_keys(const std::string& text) {
  std::vector<std::string> repeated;
  std::vector<std::set<std::string>> open_objects;
  std::ignore = Json::parse(text, [&](int /*depth*/, Json::parse_event_t event, Json& parsed) {
    if (event == Json::parse_event_t::object_start) open_objects.emplace_back();
    if (event == Json::parse_event_t::object_end) open_objects.pop_back();
    if (event == Json::parse_event_t::key && !open_objects.back().insert(as_word(parsed)).second) {
      repeated.push_back(as_word(parsed));
    }
    return true;
  });
  return repeated;
}

struct ForeignKey {
  std::string_view name;
  std::string_view neutral;
  std::string_view reason;
};

std::optional<ForeignKey> find_foreign(std::span<const ForeignFlags> entries,
                                       std::string_view key) {
  for (const ForeignFlags& entry : entries) {
    for (const std::string_view word : split_words(entry.names)) {
      const std::vector<std::string_view> parts = split_words(word, "=");
      if (parts[0].ends_with('.') ? key.starts_with(parts[0]) : key == parts[0]) {
        return ForeignKey{parts[0], parts.size() > 1 ? parts[1] : "", entry.reason};
      }
    }
  }
  return std::nullopt;
}

std::string guess_at_key(std::string_view key) {
  std::vector<std::string_view> names;
  for (const FlagSpec& spec : honoured_deepspeed_keys()) names.push_back(spec.name);
  for (const ForeignFlags& entry : no_effect_deepspeed_keys()) {
    for (const std::string_view name : split_words(entry.names)) names.push_back(name);
  }
  return did_you_mean(key, names);
}

/// Sorts each key of one file into honoured, without effect, or a problem.
class KeyReader {
 public:
  KeyReader(const Path& path, Findings& findings) : file_(path.string()), findings_(findings) {}

  DeepSpeedFile::Values read(const Json& root) {
    read_block(root, "");
    if (!idle_keys_.empty()) {
      findings_.note("no effect: {} in {}", join_words(idle_keys_, ", "), file_);
    }
    return std::move(values_);
  }

 private:
  void read_block(const Json& block, const std::string& prefix) {
    for (const auto& [name, value] : block.items()) {
      const std::string key = prefix + name;
      if (value.is_null() || value == "auto" || name.starts_with('_')) continue;
      if (!value.is_object() || find_honoured(key) != nullptr) {
        read_key(key, value);
      } else if (!is_switched_off(value)) {
        read_block(value, key + ".");
      } else if (find_honoured(key + ".enabled") != nullptr) {
        values_[key + ".enabled"] = {"false"};
      }
    }
  }

  static bool is_switched_off(const Json& block) {
    return (block.contains("enabled") && as_word(block["enabled"]) == "false") ||
           (block.contains("device") && block["device"] == "none");
  }

  static const FlagSpec* find_honoured(std::string_view key) {
    const auto keys = honoured_deepspeed_keys();
    const auto spec = std::ranges::find(keys, key, &FlagSpec::name);
    return spec == keys.end() ? nullptr : &*spec;
  }

  void read_key(const std::string& key, const Json& value) {
    if (const FlagSpec* spec = find_honoured(key)) {
      read_honoured(key, spec->type, value);
    } else if (find_foreign(no_effect_deepspeed_keys(), key)) {
      idle_keys_.push_back(key);
    } else if (const auto refused = find_foreign(refused_deepspeed_keys(), key)) {
      if (!refused->neutral.empty() && as_word(value) == refused->neutral) return;
      if (!refused_names_.insert(refused->name).second) return;  // A block is named once.
      findings_.problem("{} = {} in {} is refused: {}; remove it", key, value.dump(), file_,
                        refused->reason);
    } else {
      findings_.problem("{} in {} is unknown, and might change the maths, so remove it{}", key,
                        file_, guess_at_key(key));
    }
  }

  void read_honoured(const std::string& key, const ValueType& type, const Json& value) {
    const bool is_list = type.max_words > 1;
    const Json items = value.is_array() ? value : Json::array({value});
    std::string fault;
    if (value.is_array() != is_list) {
      fault = is_list ? "must be a list" : "must not be a list";
    } else if (std::ssize(items) < type.min_words || std::ssize(items) > type.max_words) {
      fault = "has the wrong number of entries";
    }
    std::vector<std::string> words;
    for (const Json& item : items) {
      ParsedValue parsed = parse_value(type, as_word(item));
      if (fault.empty()) fault = std::move(parsed.fault);
      words.push_back(std::move(parsed.canonical));
    }
    if (fault.empty()) {
      values_[key] = std::move(words);
    } else {
      findings_.problem("{} = {} in {}: the value {}", key, value.dump(), file_, fault);
    }
  }

  std::string file_;
  Findings& findings_;
  DeepSpeedFile::Values values_;
  std::vector<std::string> idle_keys_;
  std::set<std::string_view> refused_names_;
};

}  // namespace

std::string DeepSpeedFile::place(std::string_view key) const {
  return fmt::format("{} in {}", key, path_.string());
}

std::string DeepSpeedFile::text(std::string_view key) const {
  const auto entry = values_.find(key);
  return entry == values_.end() ? "" : join_words(entry->second);
}

std::optional<int64_t> DeepSpeedFile::integer(std::string_view key) const {
  return parse_integer(text(key));
}

std::optional<double> DeepSpeedFile::real(std::string_view key) const {
  return parse_real(text(key));
}

std::vector<int64_t> DeepSpeedFile::integers(std::string_view key) const {
  std::vector<int64_t> numbers;
  for (const std::string words = text(key); const auto word : split_words(words)) {
    numbers.push_back(*parse_integer(word));
  }
  return numbers;
}

std::vector<double> DeepSpeedFile::reals(std::string_view key) const {
  std::vector<double> numbers;
  for (const std::string words = text(key); const auto word : split_words(words)) {
    numbers.push_back(*parse_real(word));
  }
  return numbers;
}

std::optional<double> DeepSpeedFile::over_flag(std::string_view flag, std::string_view key,
                                               std::optional<double> filed,
                                               Findings& findings) const {
  const Flags& flags = findings.flags();
  const std::optional<double> flagged = flags.real(flag);
  const bool overrides = flags.overrides(flag);
  if (filed && flags.has(flag) && filed != flagged) {
    findings.warn("{} is {}, but {} is {}; the {} wins", flag, *flagged, place(key), text(key),
                  overrides ? "flag" : "file");
  }
  return filed && !overrides ? filed : flagged;
}

DeepSpeedFile read_deepspeed_file(const Flags& flags, Findings& findings) {
  const Path path = flags.text("--deepspeed_config");
  if (path.empty()) {
    if (flags.has("--deepspeed")) findings.missing("--deepspeed_config", "--deepspeed needs it");
    return {};
  }
  if (!flags.has("--deepspeed")) {
    findings.missing("--deepspeed", "without it, --deepspeed_config would be ignored");
  }
  if (findings.does_without(path, "the plan follows the flags alone")) return {};
  std::string text;
  Json root;
  try {
    text = as_strict_json(read_text_file(path, kMaxFileBytes));
    root = parse_json(text, path.string());
    if (!root.is_object()) fail("{} must hold one JSON object, {{...}}", path.string());
  } catch (const Error& error) {
    findings.stop(fmt::format("--deepspeed_config: {}", error.what()));
  }
  for (const std::string& key : repeated_keys(text)) {
    findings.problem("{} appears twice in one block of {}; keep one", key, path.string());
  }
  return {path, KeyReader(path, findings).read(root)};
}

}  // namespace bevatron
