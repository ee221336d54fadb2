#include <nlohmann/json.hpp>

#include <fmt/format.h>

#include <algorithm>

#include "base/json.h"
#include "base/standard_output.h"
#include "base/stopwatch.h"
#include "checkpoint/safetensors.h"
#include "cli/commands/commands.h"
#include "cli/live_retrieval.h"
#include "config/configs.h"
#include "config/device.h"
#include "config/text_request.h"
#include "data/multimodal/image_prompt.h"
#include "formats/loading.h"
#include "infer/generation.h"
#include "train/memory_check.h"

namespace bevatron {
namespace {

/// An image model's prompt. Its tiles, and the end of its answer, go into `generation`.
std::vector<int32_t> encode_with_images(const GenerateConfig& config, Generation& generation) {
  auto [sample, end_of_turn] = encode_image_prompt(config.image_format.value(), config.tokenizer,
                                                   config.images, config.conversation);
  generation.end_of_turn = end_of_turn;
  generation.tiles = std::move(sample.tiles);
  if (sample.tokens.empty()) return {generation.stop_id};
  if (!generation.tiles.empty() && std::ssize(sample.tokens) > generation.context) {
    fail<UsageError>(
        "--prompt and --image make {} tokens, but the model sees only {}; shorten the prompt, or "
        "give fewer images or a lower --max-num-tiles",
        sample.tokens.size(), generation.context);
  }
  return std::move(sample.tokens);
}

void write_logits(const Path& file, std::span<const float> logits, int64_t vocab_size) {
  const Shape shape{std::ssize(logits) / vocab_size, vocab_size};
  SafetensorsWriter writer(file, {{"logits", DType::f32, {shape.rows, shape.cols}}});
  writer.append(Tensor::borrow(logits).reshape(shape));
  writer.finish();
}

}  // namespace

int run_generate(const Flags& flags) {
  const Log log = Log::diagnostics();
  const GenerateConfig config = generate_config(flags, log);
  const auto tokenizer = make_tokenizer(config.tokenizer);
  const auto backend = make_backend(runtime_config(flags), config.dtype, log);
  LiveRetrieval retrieval(flags, config, *tokenizer, *backend, log);
  TextRequest request = text_request(config, *tokenizer);
  std::vector<int32_t>& prompt = request.prompt;
  Generation& generation = request.generation;
  if (flags.has("--task")) prompt = retrieval.question_prompt();
  if (prompt.empty()) prompt.push_back(tokenizer->eod());
  if (config.image_format) prompt = encode_with_images(config, generation);
  generation.reading = retrieval.reading();
  fit_to_context(request, config, "--prompt");

  const Path logits_file = flags.text("--logits-file");
  std::vector<float> logits;
  if (!logits_file.empty()) {
    generation.on_logits = [&](auto row) { logits.insert(logits.end(), row.begin(), row.end()); };
  }

  Mesh mesh;
  Model model(config.model, {.dtype = config.dtype}, *backend, mesh);
  check_inference_memory(model, *backend, 1);
  load_for_inference(model, config.candidates, *backend, *mesh.world, log);

  std::vector<int32_t> ids;
  std::string text;
  if (!config.json && !config.chat_template && !config.image_format) print_result(config.prompt);
  const Stopwatch stopwatch;
  generate(model, *backend, prompt, generation, [&](int32_t id) {
    ids.push_back(id);
    if (generation.stops_at(id)) return;
    const std::string piece = tokenizer->decode(std::span(ids).last(1));
    text += piece;
    if (!config.json) print_result(piece);
  });
  const double seconds = stopwatch.seconds();
  if (config.json) {
    OrderedJson result{{"text", text}, {"token_ids", ids}};
    retrieval.add_passages(result);
    print_result(json_text(result) + '\n');
  } else {
    print_result("\n" + retrieval.as_text());
  }
  if (std::ssize(ids) < config.tokens && !generation.stops_at(ids.back())) {
    log.warn("the answer ends here, because the model sees only {} tokens", generation.context);
  }
  log.info("generated {} tokens in {:.3f} s", ids.size(), seconds);
  if (!logits_file.empty()) write_logits(logits_file, logits, config.model.vocab_size);
  return 0;
}

}  // namespace bevatron
