#include "formats/hugging_face/chat_writer.h"

#include "data/chat/conversation_encoder.h"
#include "data/chat/jinja.h"
#include "formats/hugging_face/copied_settings.h"

namespace bevatron::hugging_face {

void add_chat_template(TokenizerCopy& copy, const Tokenizer& tokenizer, const ChatTemplate& format,
                       std::string_view eos) {
  const std::optional<int32_t> bos = tokenizer.bos();
  const std::string jinja = to_jinja(format, bos ? tokenizer.decode({&*bos, 1}) : "", eos);
  // Newer readers look in the file, and older ones in the settings.
  copy.files[std::string(kJinjaName)] = jinja;
  edit_json(copy, "tokenizer_config.json",
            [&](Json& settings) { settings["chat_template"] = jinja; });
  edit_json(copy, "generation_config.json", [&](Json& settings) {
    add_stop_id(settings["eos_token_id"], tokenizer.eod());
    add_stop_id(settings["eos_token_id"], ConversationEncoder(format, tokenizer).end_of_turn());
  });
}

}  // namespace bevatron::hugging_face
