#include <nlohmann/json.hpp>

#include <fmt/format.h>

#include <algorithm>

#include "base/json.h"
#include "base/standard_output.h"
#include "base/stopwatch.h"
#include "checkpoint/safetensors.h"
#include "cli/commands/commands.h"
#include "cli/engine_ranks.h"
#include "cli/live_retrieval.h"
#include "cli/prompts_file.h"
#include "config/configs.h"

namespace bevatron {
namespace {

void write_logits(const Path& file, std::span<const float> logits, int64_t vocab_size) {
  const Shape shape{std::ssize(logits) / vocab_size, vocab_size};
  SafetensorsWriter writer(file, {{"logits", DType::f32, {shape.rows, shape.cols}}});
  writer.append(Tensor::borrow(logits).reshape(shape));
  writer.finish();
}

void answer_prompt(const Flags& flags, const GenerateConfig& config, Engine& engine,
                   Backend& backend, const std::function<void()>& load, const Log& log) {
  LiveRetrieval retrieval(flags, config, engine.tokenizer(), backend, log);
  TokenRequest request = engine.encode(config.request);
  if (flags.has("--task")) request.prompt = retrieval.question_prompt();
  if (request.prompt.empty()) request.prompt = {engine.tokenizer().eod()};
  request.reading = retrieval.reading();
  engine.batcher().check(request, "--prompt");
  const Path logits_file = flags.text("--logits-file");
  std::vector<float> logits;
  if (!logits_file.empty()) {
    request.on_logits = [&](auto row) { logits.insert(logits.end(), row.begin(), row.end()); };
  }
  load();

  const bool converses = config.engine.converses();
  if (!config.json && !converses) print_result(config.request.conversation.back().content);
  const Stopwatch stopwatch;
  const Reply reply = engine.generate(std::move(request), config.json ? nullptr : print_result);
  const double seconds = stopwatch.seconds();
  if (config.json) {
    OrderedJson result{{"text", reply.text}, {"token_ids", reply.ids}};
    retrieval.add_passages(result);
    print_result(json_text(result) + '\n');
  } else {
    print_result("\n" + retrieval.as_text());
  }
  const int64_t context = engine.batcher().context();
  if (reply.filled_context && converses) {
    log.warn("the answer ends here, because the model sees only {} tokens", context);
  } else if (reply.filled_context) {
    log.info("the text went on without its start, because the model sees only {} tokens", context);
  }
  log.info("generated {} tokens in {:.3f} s", reply.ids.size(), seconds);
  if (!logits_file.empty()) write_logits(logits_file, logits, config.engine.model.vocab_size);
}

}  // namespace

int run_generate(const Flags& flags) {
  const Log log = leader_log(flags, Log::diagnostics());
  const GenerateConfig config = generate_config(flags, log);
  return run_with_engine(
      flags, config.engine, log, [&](Engine& engine, Backend& backend, const auto& load) {
        if (flags.has("--prompts-file")) {
          answer_prompts_file(flags.text("--prompts-file"), config.request, engine, load, log);
        } else {
          answer_prompt(flags, config, engine, backend, load, log);
        }
        return 0;
      });
}

}  // namespace bevatron
