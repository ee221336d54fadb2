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
#include "infer/generation.h"
#include "train/memory_check.h"

namespace bevatron {
namespace {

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
  const auto backend = make_backend(runtime_config(flags), config.engine.dtype, log);
  Engine engine(config.engine, *backend);
  LiveRetrieval retrieval(flags, config, engine.tokenizer(), *backend, log);

  Engine::Task task = engine.encode(config.request);
  if (flags.has("--task")) task.prompt = retrieval.question_prompt();
  if (task.prompt.empty()) task.prompt = {engine.tokenizer().eod()};
  task.generation.reading = retrieval.reading();
  engine.check(task, "--prompt");
  const Path logits_file = flags.text("--logits-file");
  std::vector<float> logits;
  if (!logits_file.empty()) {
    task.generation.on_logits = [&](auto row) {
      logits.insert(logits.end(), row.begin(), row.end());
    };
  }
  check_inference_memory(engine.model(), *backend, 1);
  engine.load(log);

  const bool converses = config.engine.converses();
  if (!config.json && !converses) print_result(config.request.conversation.back().content);
  const Stopwatch stopwatch;
  const auto [ids, text, filled_context] =
      engine.generate(std::move(task), config.json ? nullptr : print_result);
  const double seconds = stopwatch.seconds();
  if (config.json) {
    OrderedJson result{{"text", text}, {"token_ids", ids}};
    retrieval.add_passages(result);
    print_result(json_text(result) + '\n');
  } else {
    print_result("\n" + retrieval.as_text());
  }
  const int64_t context = longest_sequence(config.engine.model);
  if (filled_context && converses) {
    log.warn("the answer ends here, because the model sees only {} tokens", context);
  } else if (filled_context) {
    log.info("the text went on without its start, because the model sees only {} tokens", context);
  }
  log.info("generated {} tokens in {:.3f} s", ids.size(), seconds);
  if (!logits_file.empty()) write_logits(logits_file, logits, config.engine.model.vocab_size);
  return 0;
}

}  // namespace bevatron
