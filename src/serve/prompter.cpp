#include "serve/prompter.h"

#include <algorithm>

#include "base/numbers.h"
#include "base/random.h"
#include "base/text.h"
#include "data/images/decode.h"
#include "serve/api_error.h"

namespace bevatron::serve {
namespace {

constexpr int64_t kCompletionTokens = 16;  ///< OpenAI's default.
constexpr int64_t kMaxRequestPixels = int64_t{1} << 26;

[[noreturn]] void refuse_for_template(std::string_view what) {
  fail(
      "the model's chat template has no place for {}; remove that, or start the server with "
      "another --sft-template",
      what);
}

bool makes_calls(const ChatTurn& turn) {
  return std::ranges::count(turn.others, "tool_calls", &Field::key) > 0;
}

/// With the numbered ones, such as <image-2>.
size_t count_image_markers(const Conversation& conversation) {
  size_t count = 0;
  for (const ChatTurn& turn : conversation) {
    for (const std::string_view marker : {"<image>", "<image-"}) {
      for (size_t at = 0; (at = turn.content.find(marker, at)) != marker.npos; ++at) ++count;
    }
  }
  return count;
}

}  // namespace

Prompter::Prompter(const Engine& engine, int64_t max_tokens)
    : engine_(engine), max_tokens_(max_tokens) {
  const EngineConfig& config = engine.config();
  if (config.image_format) image_encoder_.emplace(*config.image_format, config.tokenizer);
  if (!config.chat_template) return;
  for (const auto& source : {config.chat_template->jinja, config.chat_template->tool_jinja}) {
    if (source) templates_.emplace_back(*source);
  }
}

std::vector<TokenRequest> Prompter::sequences_of(const ApiRequest& request, uint64_t seed) const {
  const bool chats = request.endpoint == Endpoint::chat;
  std::vector<TokenRequest> prompts;
  const auto add = [&](TokenRequest encoded) {
    if (const int64_t context = engine_.batcher().context(); std::ssize(encoded.prompt) > context) {
      throw ApiError(400,
                     fmt::format("the prompt makes {} tokens, but the model's maximum context "
                                 "length is {}; shorten it",
                                 encoded.prompt.size(), context),
                     chats ? "messages" : "prompt", "context_length_exceeded");
    }
    prompts.push_back(std::move(encoded));
  };
  if (chats) add(encode(request.chat));
  for (const Prompt& prompt : request.prompts) add(encode(prompt));

  const int64_t max_tokens = answer_tokens(request, prompts);
  std::vector<TokenRequest> sequences;
  for (TokenRequest& prompt : prompts) {
    prompt.max_tokens = max_tokens;
    prompt.sampling = request.sampling;
    prompt.scores_generated = request.alternatives.has_value();
    prompt.alternatives = request.alternatives.value_or(0);
    if (request.echoes && request.alternatives && prompt.prompt.size() > 1) prompt.scores_from = 1;
    if (request.ignores_end) prompt.stop_ids.clear();
    engine_.batcher().check(prompt);
    for (int64_t choice = 0; choice < request.choices; ++choice)
      sequences.emplace_back(prompt).seed = choice == 0 ? seed : RandomKey{seed}.with(choice).value;
  }
  return sequences;
}

int64_t Prompter::answer_tokens(const ApiRequest& request,
                                std::span<const TokenRequest> prompts) const {
  if (request.max_tokens > max_tokens_) {
    throw ApiError(
        400,
        fmt::format("'max_tokens' is {}, but the server's --max-answer-tokens is {}; lower it",
                    *request.max_tokens, max_tokens_),
        "max_tokens");
  }
  const int64_t weight = 1 + request.alternatives.value_or(0);
  int64_t left = kMaxRequestTokens;
  for (const TokenRequest& prompt : prompts)
    left -= std::ssize(prompt.prompt) * request.choices * (request.echoes ? weight : 1);
  const int64_t room = left / (std::ssize(prompts) * request.choices * weight);
  const int64_t usual =
      request.endpoint == Endpoint::chat ? std::max<int64_t>(room, 1) : kCompletionTokens;
  const int64_t wanted =
      std::min({request.max_tokens.value_or(usual), max_tokens_, engine_.batcher().context()});
  if (left < 0 || wanted > room) {
    fail(
        "the request asks for more than {} tokens and alternatives in all; lower 'n' or "
        "'max_tokens', or send fewer prompts",
        format_count(kMaxRequestTokens));
  }
  return wanted;
}

TokenRequest Prompter::encode(const Prompt& prompt) const {
  if (const auto* text = std::get_if<std::string>(&prompt)) return engine_.encode_plain(*text);
  TokenRequest request = engine_.encode_plain("");
  request.prompt = std::get<std::vector<int32_t>>(prompt);
  return request;
}

TokenRequest Prompter::encode(const ChatInput& chat) const {
  if (!engine_.config().converses()) {
    fail(
        "the model has no chat template; use /v1/completions, or start the server with "
        "--sft-template");
  }
  check_template_takes(chat);
  if (image_encoder_) return encode_with_images(chat);
  if (!chat.images.empty()) fail("the model has no vision tower; send no image");
  const TextRequest asked{.conversation = chat.conversation, .variables = chat.variables};
  TokenRequest encoded = engine_.encode(asked);
  // One that is too long is refused anyway, and is not encoded again.
  if (std::ssize(encoded.prompt) > engine_.batcher().context()) return encoded;
  if (const auto what = engine_.left_out(asked, encoded)) refuse_for_template(*what);
  return encoded;
}

TokenRequest Prompter::encode_with_images(const ChatInput& chat) const {
  Conversation conversation = chat.conversation;
  if (conversation.back().role != Role::user) fail("the last message must be a user's");
  if (count_image_markers(conversation) != chat.images.size())
    fail("a message spells <image>, which this model keeps for images; remove it");
  const std::optional<Resizing>& resizing = engine_.config().image_format.value().resizing;
  const bool pads = resizing && resizing->pad_to_square;
  std::vector<Image> shown;
  int64_t pixels = 0;
  for (const size_t number : place_images(conversation, chat.images.size())) {
    try {
      shown.push_back(decode_image(chat.images[number]));
    } catch (const Error& error) {
      fail("image {}: {}", number + 1, error.what());
    }
    const int64_t side = std::max(shown.back().width(), shown.back().height());
    pixels += pads ? side * side : shown.back().width() * shown.back().height();
    if (pixels > kMaxRequestPixels) {
      fail("the images have more than {} pixels{}; scale them down",
           format_count(kMaxRequestPixels), pads ? " once they are padded to squares" : "");
    }
  }
  Sample sample = image_encoder_->encode_prompt(conversation, shown, engine_.batcher().context());
  TokenRequest request = engine_.encode_plain("");
  if (!sample.tokens.empty()) request.prompt = std::move(sample.tokens);
  request.tiles = std::move(sample.tiles);
  request.stop_ids.push_back(image_encoder_->end_of_turn());
  return request;
}

void Prompter::check_template_takes(const ChatInput& chat) const {
  for (const Field& variable : chat.variables) {
    const auto mentions = [&](const jinja::Template& one) { return one.mentions(variable.key); };
    if (std::ranges::none_of(templates_, mentions)) refuse_for_template(excerpt(variable.key));
  }
  for (const ChatTurn& turn : chat.conversation) {
    if (templates_.empty() && (turn.role == Role::tool || makes_calls(turn)))
      refuse_for_template("tools' calls and results");
  }
}

}  // namespace bevatron::serve
