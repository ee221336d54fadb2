#include "infer/engine.h"

#include <algorithm>

#include "data/multimodal/image_prompt.h"
#include "formats/loading.h"

namespace bevatron {

Engine::Engine(EngineConfig config, Backend& backend)
    : config_(std::move(config)),
      backend_(backend),
      tokenizer_(make_tokenizer(config_.tokenizer)),
      model_(config_.model, {.dtype = config_.dtype}, backend, mesh_) {}

void Engine::load(const Log& log) {
  load_for_inference(model_, config_.candidates, backend_, *mesh_.world, log);
}

Engine::Task Engine::encode(const TextRequest& request) const {
  const ModelSpec& model = config_.model;
  Task task{.generation = {.sampling = request.sampling,
                           .seed = request.seed,
                           .max_tokens = request.max_tokens,
                           .context = longest_sequence(model),
                           .vocab_size = std::min(model.vocab_size, tokenizer_->vocab_size()),
                           .stop_id = tokenizer_->eod(),
                           .declared_stops = config_.declared_ids.all_stops()}};
  if (config_.image_format) {
    encode_with_images(request, task);
  } else if (config_.chat_template) {
    const ConversationEncoder chat(*config_.chat_template, *tokenizer_);
    task.prompt = chat.encode_prompt(request.conversation);
    task.generation.end_of_turn = chat.end_of_turn();
  } else {
    task.prompt = tokenizer_->framing().before_prompt;
    tokenizer_->encode(request.conversation.back().content, task.prompt);
  }
  if (task.prompt.empty()) {
    // In training, documents follow the end token.
    const std::optional<int32_t> bos = config_.declared_ids.bos;
    task.prompt = {bos && *bos < model.vocab_size ? *bos : tokenizer_->eod()};
  }
  return task;
}

void Engine::encode_with_images(const TextRequest& request, Task& task) const {
  auto [sample, end_of_turn] = encode_image_prompt(config_.image_format.value(), config_.tokenizer,
                                                   request.images, request.conversation);
  task.prompt = std::move(sample.tokens);
  if (task.prompt.empty()) task.prompt = {tokenizer_->eod()};
  task.generation.end_of_turn = end_of_turn;
  task.generation.tiles = std::move(sample.tiles);
}

void Engine::check(const Task& task, std::string_view name) const {
  const int64_t context = task.generation.context;
  if (std::ssize(task.prompt) <= context) return;
  if (task.generation.tiles.empty()) {
    fail<UsageError>("{} makes {} tokens, but the model sees only {}; shorten it", name,
                     task.prompt.size(), context);
  }
  fail<UsageError>(
      "{} and --image make {} tokens, but the model sees only {}; shorten the prompt, or give "
      "fewer images or a lower --max-num-tiles",
      name, task.prompt.size(), context);
}

Reply Engine::generate(Task task, const std::function<void(std::string_view)>& on_text) {
  Generation& generation = task.generation;
  const int64_t wanted = generation.max_tokens;
  const int64_t room = generation.context - std::ssize(task.prompt) + 1;
  if (config_.converses()) generation.max_tokens = std::min(wanted, room);

  Reply reply;
  bevatron::generate(model_, backend_, std::move(task.prompt), generation, [&](int32_t id) {
    reply.ids.push_back(id);
    if (generation.stops_at(id)) return;
    const std::string piece = tokenizer_->decode({&id, 1});
    reply.text += piece;
    if (on_text) on_text(piece);
  });
  const bool cut_short = std::ssize(reply.ids) < wanted && !generation.stops_at(reply.ids.back());
  reply.filled_context = cut_short || std::ssize(reply.ids) > room;
  return reply;
}

}  // namespace bevatron
