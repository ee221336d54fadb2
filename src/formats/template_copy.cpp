#include "formats/template_copy.h"

#include <nlohmann/json.hpp>

#include "checkpoint/folders.h"
#include "checkpoint/settings.h"
#include "data/chat/jinja.h"

namespace bevatron {
namespace {

constexpr const char* kTemplateName = "sft_template.json";

}  // namespace

void write_template_copy(ChatTemplate format, const Path& folder) {
  if (format.jinja) {
    const std::optional<ChatTemplate> there = find_jinja_template(folder);
    if (there && there->jinja == format.jinja && !format.variables) return;
    format = {.name = format.name,
              .jinja = format.jinja,
              .tool_jinja = format.tool_jinja,
              .variables = format.variables};
  }
  write_durably(folder / kTemplateName,
                json_text(settings_json(format), JsonSpacing::lines) + '\n');
}

std::optional<ChatTemplate> find_template_copy(const Path& folder) {
  if (!is_present(folder / kTemplateName)) return std::nullopt;
  return read_template_file(folder / kTemplateName);
}

}  // namespace bevatron
