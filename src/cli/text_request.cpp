#include "cli/text_request.h"

#include <algorithm>

#include "cli/config/model_settings.h"

namespace bevatron {

TextRequest text_request(const GenerateConfig& config, const Tokenizer& tokenizer) {
  TextRequest request{
      .generation = {.sampling = {config.temperature, config.top_k, config.top_p},
                     .seed = config.seed,
                     .max_tokens = config.tokens,
                     .context = longest_sequence(config.model),
                     .vocab_size = std::min(config.model.vocab_size, tokenizer.vocab_size()),
                     .stop_id = tokenizer.eod()}};
  if (config.chat_template) {
    const ConversationEncoder chat(*config.chat_template, tokenizer);
    request.prompt = chat.encode_prompt(config.conversation);
    request.generation.end_of_turn = chat.end_of_turn();
  } else {
    if (const auto bos = tokenizer.bos()) request.prompt.push_back(*bos);
    tokenizer.encode(config.prompt, request.prompt);
  }
  // In training, documents follow the end token.
  if (request.prompt.empty()) request.prompt.push_back(tokenizer.eod());
  return request;
}

}  // namespace bevatron
