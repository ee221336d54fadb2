#include "formats/hugging_face/image_token_writer.h"

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "checkpoint/folders.h"
#include "checkpoint/tokenizer_copy.h"
#include "data/tokenizers/json_reading.h"

namespace bevatron::hugging_face {
namespace {

/// A file that is absent counts as an empty object.
void rewrite_json(const Path& file, const std::function<void(Json&)>& edit) {
  Json json = json_reading::read_settings(file, kMaxTokenizerFileBytes);
  edit(json);
  write_durably(file, json.dump(2) + '\n');
}

/// Lists the token wherever transformers looks for added ones.
void add_special_token(const Path& folder, const std::string& text, int32_t id) {
  Json token{{"content", text}, {"special", true}, {"single_word", false},
             {"lstrip", false}, {"rstrip", false}, {"normalized", false}};
  rewrite_json(folder / "tokenizer_config.json", [&](Json& settings) {
    const auto listed = settings.find("added_tokens_decoder");
    if (listed != settings.end() && listed->is_object()) (*listed)[std::to_string(id)] = token;
  });
  if (is_present(folder / "tokenizer.json")) {
    token["id"] = id;
    rewrite_json(folder / "tokenizer.json",
                 [&](Json& all) { all["added_tokens"].push_back(token); });
  } else {
    rewrite_json(folder / "added_tokens.json", [&](Json& ids) { ids[text] = id; });
  }
}

}  // namespace

int32_t provide_image_token(const CheckpointInfo& info, VisionLayout layout, const Path& folder,
                            const Log& log) {
  const std::string text(image_token(layout));
  int32_t spare = 0;
  if (info.tokenizer && info.tokenizer->kind != TokenizerKind::null) {
    const std::unique_ptr<Tokenizer> tokenizer = make_tokenizer(*info.tokenizer);
    std::vector<int32_t> ids;
    tokenizer->encode(text, ids);
    if (!ids.empty() && tokenizer->finds_in_text(ids.back())) return ids.back();
    const auto next = static_cast<int32_t>(tokenizer->vocab_size());
    if (layout == VisionLayout::llava) {
      log.info("Adding {} to the tokenizer, as id {}.", text, next);
      add_special_token(folder, text, next);
      return next;
    }
    if (next < info.model.vocab_size) spare = next;
  }
  log.warn(
      "there is no {} token, without which transformers has no processor for the result; in a "
      "prompt, put id {} for each of an image's embeddings",
      text, spare);
  return spare;
}

}  // namespace bevatron::hugging_face
