#include "formats/hugging_face/chat_writer.h"

#include "data/chat/conversation_encoder.h"
#include "data/chat/jinja.h"
#include "formats/hugging_face/copied_settings.h"

namespace bevatron::hugging_face {
namespace {

bool is_tokenizers_own(const ChatTemplate& format, const TokenizerSpec& spec) {
  const std::optional<ChatTemplate> own = find_jinja_template(spec);
  return own && own->jinja == format.jinja && own->tool_jinja == format.tool_jinja;
}

}  // namespace

void add_chat_template(TokenizerCopy& copy, const TokenizerSpec& spec, const Tokenizer& tokenizer,
                       const ChatTemplate& format, std::string_view eos) {
  edit_json(copy, "generation_config.json", [&](Json& settings) {
    add_stop_id(settings["eos_token_id"], tokenizer.eod());
    add_stop_id(settings["eos_token_id"], ConversationEncoder(format, tokenizer).end_of_turn());
  });
  if (format.jinja && is_folder(spec.kind) && is_tokenizers_own(format, spec)) return;

  const std::optional<int32_t> bos = tokenizer.bos();
  const std::string jinja =
      format.jinja ? *format.jinja : to_jinja(format, bos ? tokenizer.decode({&*bos, 1}) : "", eos);
  std::erase_if(copy.files, [](const auto& file) {
    return file.first.starts_with(kMoreTemplatesName) || file.first == "chat_template.json";
  });
  if (format.tool_jinja)
    copy.files[fmt::format("{}/tool_use.jinja", kMoreTemplatesName)] = *format.tool_jinja;
  // Newer readers look in the file, and older ones in the settings.
  copy.files[std::string(kJinjaName)] = jinja;
  edit_json(copy, "tokenizer_config.json",
            [&](Json& settings) { settings["chat_template"] = jinja; });
}

}  // namespace bevatron::hugging_face
