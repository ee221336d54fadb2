// The JSON files that hold templates: our own, and the settings of a Hugging Face tokenizer.

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "data/chat/chat_template.h"
#include "data/chat/jinja.h"

namespace bevatron {
namespace {

constexpr int64_t kMaxTemplateBytes = 1 << 20;

void read_value(std::string_view key, const Json& value, bool& field) {
  if (!value.is_boolean()) fail("\"{}\" must be true or false", key);
  field = value.get<bool>();
}

void read_value(std::string_view key, const Json& value, std::string& field) {
  if (!value.is_string()) fail("\"{}\" must be a string", key);
  field = value.get<std::string>();
}

void read_value(std::string_view key, const Json& value, std::optional<std::string>& field) {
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

}  // namespace

ChatTemplate read_template_file(const Path& path) {
  Json fields = read_json_file(path, kMaxTemplateBytes);
  try {
    return parse_template(std::move(fields), path.stem());
  } catch (const Error& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

std::optional<JinjaFile> find_jinja_template(const TokenizerSpec& spec) {
  const std::vector<Path> files = tokenizer_files(spec);
  if (files.empty()) return std::nullopt;
  const Path folder = files.front().parent_path();
  if (const Path file = folder / kJinjaName; std::filesystem::exists(file)) {
    return JinjaFile{file, read_text_file(file, kMaxTemplateBytes)};
  }
  const Path file = folder / "tokenizer_config.json";
  if (!std::filesystem::exists(file)) return std::nullopt;
  const Json settings = read_json_file(file, kMaxTokenizerSettingsBytes);
  const auto entry = settings.find("chat_template");
  if (entry == settings.end() || entry->is_null()) return std::nullopt;
  if (entry->is_string()) return JinjaFile{file, entry->get<std::string>()};
  for (const Json& named : *entry) {
    if (named.contains("name") && named["name"] == "default" && named.contains("template") &&
        named["template"].is_string()) {
      return JinjaFile{file, named["template"].get<std::string>()};
    }
  }
  return JinjaFile{file, ""};
}

}  // namespace bevatron
