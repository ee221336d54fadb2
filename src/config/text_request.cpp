#include "config/text_request.h"

#include <algorithm>

#include "base/error.h"
#include "config/model_settings.h"

namespace bevatron {

TextRequest text_request(const GenerateConfig& config, const Tokenizer& tokenizer) {
  TextRequest request{
      .generation = {.sampling = {config.temperature, config.top_k, config.top_p},
                     .seed = config.seed,
                     .max_tokens = config.tokens,
                     .context = longest_sequence(config.model),
                     .vocab_size = std::min(config.model.vocab_size, tokenizer.vocab_size()),
                     .stop_id = tokenizer.eod(),
                     .declared_stops = config.declared_ids.all_stops()}};
  if (config.chat_template) {
    const ConversationEncoder chat(*config.chat_template, tokenizer);
    request.prompt = chat.encode_prompt(config.conversation);
    request.generation.end_of_turn = chat.end_of_turn();
  } else {
    request.prompt = tokenizer.framing().before_prompt;
    tokenizer.encode(config.prompt, request.prompt);
  }
  if (request.prompt.empty()) {
    // In training, documents follow the end token.
    const std::optional<int32_t> bos = config.declared_ids.bos;
    request.prompt = {bos && *bos < config.model.vocab_size ? *bos : tokenizer.eod()};
  }
  return request;
}

void fit_to_context(TextRequest& request, const GenerateConfig& config, std::string_view name) {
  Generation& generation = request.generation;
  const int64_t room = generation.context - std::ssize(request.prompt) + 1;
  if (room < 1) {
    fail<UsageError>("{} makes {} tokens, but the model sees only {}; shorten it", name,
                     request.prompt.size(), generation.context);
  }
  if (config.chat_template || config.image_format) {
    generation.max_tokens = std::min(generation.max_tokens, room);
  }
}

}  // namespace bevatron
