#include "infer/engine.h"

#include <algorithm>
#include <map>

#include "data/multimodal/image_prompt.h"
#include "formats/loading.h"

namespace bevatron {
namespace {

/// So many requests are queued ahead, among which the batcher finds shared prefixes.
constexpr int64_t kQueuedRequests = 256;

/// The replies that have not been handed on, in the order of their requests.
class OpenReplies {
 public:
  explicit OpenReplies(Batcher& batcher) : batcher_(batcher) {}
  OpenReplies(const OpenReplies&) = delete;
  OpenReplies& operator=(const OpenReplies&) = delete;
  ~OpenReplies() {
    for (const auto& [sequence, reply] : replies) batcher_.cancel(sequence);
  }

  std::map<SequenceId, Reply> replies;

 private:
  Batcher& batcher_;
};

std::optional<ConversationEncoder> encoder_for(const EngineConfig& config,
                                               const Tokenizer& tokenizer) {
  if (!config.chat_template || config.image_format) return std::nullopt;
  return std::optional<ConversationEncoder>(std::in_place, *config.chat_template, tokenizer);
}

}  // namespace

ExecutionConfig engine_execution(const EngineConfig& config, const MeshShape& mesh) {
  return {.dtype = config.dtype, .sequence_parallel = mesh.tp > 1 && config.model.has_experts()};
}

Engine::Engine(EngineConfig config, Backend& backend, Mesh* mesh, int sharing_ranks)
    : config_(std::move(config)),
      backend_(backend),
      tokenizer_(make_tokenizer(config_.tokenizer)),
      chat_(encoder_for(config_, *tokenizer_)),
      mesh_(mesh != nullptr ? *mesh : own_mesh_),
      model_(config_.model, engine_execution(config_, mesh_.shape), backend, mesh_),
      batcher_(model_, config_.model, backend, mesh_, tokenizer_->vocab_size(), config_.limits,
               sharing_ranks) {}

void Engine::load(const Log& log) {
  load_for_inference(model_, config_.candidates, backend_, *mesh_.world, log);
}

TokenRequest Engine::encode(const TextRequest& request) const {
  TokenRequest encoded =
      encode_plain(config_.converses() ? "" : request.conversation.back().content);
  encoded.max_tokens = request.max_tokens;
  encoded.sampling = request.sampling;
  encoded.seed = request.seed;
  encoded.slides = !config_.converses();
  if (config_.image_format) {
    encode_with_images(request, encoded);
  } else if (chat_) {
    encoded.prompt = chat_->encode_prompt(request.conversation, request.variables);
    encoded.stop_ids.push_back(chat_->end_of_turn());
    fill_empty_prompt(encoded);
  }
  return encoded;
}

std::optional<std::string_view> Engine::left_out(const TextRequest& request,
                                                 const TokenRequest& encoded) const {
  // `remove` returns how many it has removed.
  const auto does_without = [&](const auto& remove) {
    TextRequest without = request;
    try {
      return remove(without) > 0 && !without.conversation.empty() &&
             encode(without).prompt == encoded.prompt;
    } catch (const Error&) {
      return false;  // The template has missed them.
    }
  };
  const auto tools = [](TextRequest& one) {
    return std::erase_if(one.variables, [](const Field& given) { return given.key == "tools"; });
  };
  const auto calls = [](TextRequest& one) {
    size_t count = 0;
    for (ChatTurn& turn : one.conversation)
      count += std::erase_if(turn.others, [](const Field& any) { return any.key == "tool_calls"; });
    return count;
  };
  const auto results = [](TextRequest& one) {
    return std::erase_if(one.conversation,
                         [](const ChatTurn& turn) { return turn.role == Role::tool; });
  };
  if (does_without(tools)) return "'tools'";
  if (does_without(calls)) return "the messages' 'tool_calls'";
  if (does_without(results)) return "tools' results";
  return std::nullopt;
}

TokenRequest Engine::encode_plain(std::string_view text) const {
  TokenRequest encoded{.prompt = tokenizer_->framing().before_prompt,
                       .stop_ids = config_.declared_ids.all_stops()};
  encoded.stop_ids.push_back(tokenizer_->eod());
  tokenizer_->encode(text, encoded.prompt);
  fill_empty_prompt(encoded);
  return encoded;
}

void Engine::fill_empty_prompt(TokenRequest& request) const {
  if (!request.prompt.empty()) return;
  const std::optional<int32_t> bos = config_.declared_ids.bos;
  request.prompt = {bos && *bos < config_.model.vocab_size ? *bos : tokenizer_->eod()};
}

void Engine::encode_with_images(const TextRequest& request, TokenRequest& encoded) const {
  if (!request.variables.empty())
    fail<UsageError>("an image model's format has no place for {}", request.variables.front().key);
  auto [sample, end_of_turn] = encode_image_prompt(config_.image_format.value(), config_.tokenizer,
                                                   request.images, request.conversation);
  encoded.prompt = std::move(sample.tokens);
  if (encoded.prompt.empty()) encoded.prompt = {tokenizer_->eod()};
  encoded.stop_ids.push_back(end_of_turn);
  encoded.tiles = std::move(sample.tiles);
}

void Engine::generate_all(const std::function<std::optional<TokenRequest>()>& next,
                          const std::function<void(Reply)>& on_reply,
                          const std::function<void(int64_t, std::string_view)>& on_text) {
  require(batcher_.idle(), "the batcher has other work");
  OpenReplies open(batcher_);
  SequenceId first = 0;
  for (bool has_more = true; has_more || !batcher_.idle();) {
    while (has_more && batcher_.waiting() < kQueuedRequests) {
      std::optional<TokenRequest> request = next();
      has_more = request.has_value();
      if (!request) break;
      Reply reply{.prompt_tokens = std::ssize(request->prompt)};
      const SequenceId sequence = batcher_.submit(std::move(*request));
      open.replies.emplace(sequence, std::move(reply));
      if (first == 0) first = sequence;
    }
    for (const SequenceEvent& event : batcher_.step()) {
      if (event.finish == Finish::failed) fail("{}", event.error);
      Reply& reply = open.replies.at(event.sequence);
      reply.finish = event.finish;
      if (!event.token) continue;
      reply.ids.push_back(event.token->id);
      reply.filled_context = event.finish == Finish::context ||
                             reply.prompt_tokens + std::ssize(reply.ids) > batcher_.context() + 1;
      if (event.finish == Finish::stop) continue;
      const std::string piece = tokenizer_->decode({&event.token->id, 1});
      reply.text += piece;
      if (on_text) on_text(event.sequence - first, piece);
    }
    while (!open.replies.empty() && open.replies.begin()->second.finish != Finish::not_yet)
      on_reply(std::move(open.replies.extract(open.replies.begin()).mapped()));
  }
}

Reply Engine::generate(TokenRequest request, const std::function<void(std::string_view)>& on_text) {
  std::optional<TokenRequest> only = std::move(request);
  Reply result;
  generate_all([&] { return std::exchange(only, std::nullopt); },
               [&](Reply reply) { result = std::move(reply); },
               [&](int64_t /*number*/, std::string_view piece) {
                 if (on_text) on_text(piece);
               });
  return result;
}

}  // namespace bevatron
