// The JSON files that hold templates: our own, and the settings of a Hugging Face tokenizer.

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "data/chat/chat_template.h"
#include "data/chat/jinja.h"
#include "data/jinja/template.h"

namespace bevatron {
namespace {

void read_value(std::string_view key, const Json& value, bool& field) {
  if (!value.is_boolean()) fail("\"{}\" must be true or false", key);
  field = value.get<bool>();
}

void read_value(std::string_view key, const Json& value, std::string& field) {
  if (!value.is_string()) fail("\"{}\" must be a string", key);
  field = value.get<std::string>();
}

template <class T>
void read_value(std::string_view key, const Json& value, std::optional<T>& field) {
  field.reset();
  if (!value.is_null()) read_value(key, value, field.emplace());
}

ChatTemplate parse_template(Json fields, const std::string& name) {
  if (!fields.is_object()) fail(R"(it must be an object such as {{"user": "Q: {{content}}\n"}})");
  std::string base = "plain";
  if (fields.contains("base")) read_value("base", fields["base"], base);
  fields.erase("base");
  std::optional<ChatTemplate> format = built_in_template(base);
  if (!format) fail("\"base\" is {}; choose one of {}", excerpt(base), kBuiltInTemplates);
  format->name = name;

  std::string keys = "base";
  auto take = [&](const char* key, auto& field) {
    keys += fmt::format(", {}", key);
    if (fields.contains(key)) read_value(key, fields[key], field);
    fields.erase(key);
  };
  visit_fields(*format, take);
  if (!fields.empty()) fail("{} is no key; there are {}", excerpt(fields.begin().key()), keys);
  check_placeholders(*format);
  return *format;
}

ChatTemplate jinja_format(const Path& file, std::string source) {
  return {.name = file.string(), .jinja = std::move(source)};
}

std::optional<std::string> template_text(const Path& file) {
  if (!std::filesystem::exists(file)) return std::nullopt;
  return read_text_file(file, jinja::kMaxSourceBytes);
}

/// Under "chat_template" is a template, or a list or an object of named ones.
std::optional<ChatTemplate> template_in(const Json& settings, const Path& file) {
  const auto entry = settings.find("chat_template");
  if (entry == settings.end() || entry->is_null()) return std::nullopt;
  if (entry->is_string()) return jinja_format(file, entry->get<std::string>());
  const auto named = [&](const char* name) -> std::optional<std::string> {
    Json found = entry->is_object() ? entry->value(name, Json()) : Json();
    for (const Json& item : *entry) {
      if (item.is_object() && item.value("name", Json()) == name)
        found = item.value("template", Json());
    }
    return found.is_string() ? std::optional(found.get<std::string>()) : std::nullopt;
  };
  const std::optional<std::string> plain = named("default");
  if (!plain) {
    fail("{} has no chat template named \"default\"; give one to --sft-template as a file",
         file.string());
  }
  ChatTemplate format = jinja_format(file, *plain);
  format.tool_jinja = named("tool_use");
  return format;
}

ChatTemplate read_json_template(const Path& path) {
  Json fields = read_json_file(path, kMaxTokenizerSettingsBytes);
  if (const auto format = template_in(fields, path)) return *format;
  try {
    return parse_template(std::move(fields), path.stem());
  } catch (const Error& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

}  // namespace

ChatTemplate read_template_file(const Path& path) {
  if (std::filesystem::is_directory(path)) {
    if (const auto format = find_jinja_template(path)) return *format;
    fail("{} has no {}, and no template in its tokenizer_config.json", path.string(), kJinjaName);
  }
  if (path.extension() == ".json") return read_json_template(path);
  std::string text = read_text_file(path, jinja::kMaxSourceBytes);
  // Patterns in JSON hold neither of Jinja's tags.
  const bool is_jinja = text.find("{%") != text.npos || text.find("{{") != text.npos;
  return is_jinja ? jinja_format(path, std::move(text)) : read_json_template(path);
}

std::optional<ChatTemplate> find_jinja_template(const Path& folder) {
  if (const auto source = template_text(folder / kJinjaName)) {
    ChatTemplate format = jinja_format(folder / kJinjaName, *source);
    format.tool_jinja = template_text(folder / kMoreTemplatesName / "tool_use.jinja");
    return format;
  }
  for (const Path& file : {folder / "tokenizer_config.json", folder / "chat_template.json"}) {
    if (!std::filesystem::exists(file)) continue;
    if (auto format = template_in(read_json_file(file, kMaxTokenizerSettingsBytes), file))
      return format;
  }
  return std::nullopt;
}

std::optional<ChatTemplate> find_jinja_template(const TokenizerSpec& spec) {
  const std::vector<Path> files = tokenizer_files(spec);
  if (files.empty()) return std::nullopt;
  return find_jinja_template(files.front().parent_path());
}

}  // namespace bevatron
