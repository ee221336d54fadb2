#include "checkpoint/hugging_face/chat_writer.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "data/chat/conversation_encoder.h"
#include "data/chat/jinja.h"

namespace bevatron::hugging_face {
namespace {

template <class Edit>
void edit_json(TokenizerCopy& copy, const std::string& name, const Edit& edit) {
  std::string& text = copy.files[name];
  Json settings = text.empty() ? Json::object() : parse_json(text, name);
  if (!settings.is_object()) fail("the tokenizer's {} is not a JSON object; mend it", name);
  edit(settings);
  text = settings.dump(2) + '\n';
}

/// `listed` is null, an id or a list of ids.
void add_stop_id(Json& listed, int32_t id) {
  if (listed.is_null() || listed == id) {
    listed = id;
    return;
  }
  if (!listed.is_array()) listed = Json::array({listed});
  if (std::find(listed.begin(), listed.end(), id) == listed.end()) listed.push_back(id);
}

}  // namespace

void add_chat_template(TokenizerCopy& copy, const Tokenizer& tokenizer, const ChatTemplate& format,
                       std::string_view eos) {
  const std::optional<int32_t> bos = tokenizer.bos();
  const std::string jinja = to_jinja(format, bos ? tokenizer.decode({&*bos, 1}) : "", eos);
  // Newer readers look in the file, and older ones in the settings.
  copy.files[std::string(kJinjaName)] = jinja;
  edit_json(copy, "tokenizer_config.json", [&](Json& settings) {
    settings["chat_template"] = jinja;
    // SentencePiece put a space before each stretch of text between special tokens.
    if (is_sentencepiece(copy.kind)) settings["legacy"] = true;
  });
  edit_json(copy, "generation_config.json", [&](Json& settings) {
    add_stop_id(settings["eos_token_id"], tokenizer.eod());
    add_stop_id(settings["eos_token_id"], ConversationEncoder(format, tokenizer).end_of_turn());
  });
}

}  // namespace bevatron::hugging_face
