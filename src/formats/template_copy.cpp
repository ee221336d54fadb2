#include "formats/template_copy.h"

#include "checkpoint/folders.h"
#include "checkpoint/settings.h"

namespace bevatron {
namespace {

constexpr const char* kTemplateName = "sft_template.json";

}  // namespace

void write_template_copy(const ChatTemplate& format, const Path& folder) {
  write_durably(folder / kTemplateName,
                settings_json(format, JsonText::Spacing::lines).text() + '\n');
}

std::optional<ChatTemplate> find_template_copy(const Path& folder) {
  if (!is_present(folder / kTemplateName)) return std::nullopt;
  return read_template_file(folder / kTemplateName);
}

}  // namespace bevatron
