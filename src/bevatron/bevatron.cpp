#include "bevatron/bevatron.h"

#include <algorithm>

#include "base/error.h"
#include "cli/program.h"
#include "cli/version.h"
#include "config/configs.h"
#include "config/device.h"
#include "train/memory_check.h"

namespace bevatron {
namespace {

EngineConfig text_model_config(const Path& checkpoint, const Flags& flags, const Log& log) {
  EngineConfig config = engine_config(checkpoint, flags, log);
  if (config.model.retro || config.model.vision) {
    fail(
        "{} reads neighbours or images, which LanguageModel cannot give it; use `bevatron "
        "generate`",
        checkpoint.string());
  }
  return config;
}

}  // namespace

std::string_view version() { return version_number(); }

int run_command_line(const std::vector<std::string>& arguments_with_program_name) {
  const std::vector<std::string>& words = arguments_with_program_name;
  if (words.empty()) return run_program("bevatron", {});
  return run_program(words[0], {words.begin() + 1, words.end()});
}

struct LanguageModel::Parts {
  Parts(Flags given, const EngineConfig& config, const Log& log)
      : flags(std::move(given)),
        backend(make_backend(runtime_config(flags), config.dtype, log)),
        engine(config, *backend) {
    check_inference_memory(engine.model(), *backend, 1);
    engine.load(log);
  }

  Flags flags;
  std::unique_ptr<Backend> backend;
  Engine engine;
};

LanguageModel::LanguageModel(const std::string& checkpoint, std::vector<std::string> flags) {
  const Flags given(Command::generate, std::move(flags));
  const Log log = Log::diagnostics();
  parts_ = std::make_unique<Parts>(given, text_model_config(checkpoint, given, log), log);
}

LanguageModel::LanguageModel(LanguageModel&& other) noexcept = default;
LanguageModel& LanguageModel::operator=(LanguageModel&& other) noexcept = default;
LanguageModel::~LanguageModel() = default;

std::vector<int32_t> LanguageModel::encode(std::string_view text) const {
  std::vector<int32_t> ids;
  parts_->engine.tokenizer().encode(text, ids);
  return ids;
}

std::string LanguageModel::decode(const std::vector<int32_t>& ids) const {
  const int64_t size = parts_->engine.tokenizer().vocab_size();
  const auto stray = std::ranges::find_if(ids, [&](int32_t id) { return id < 0 || id >= size; });
  if (stray != ids.end()) fail("{} is no token id; they go from 0 to {}", *stray, size - 1);
  return parts_->engine.tokenizer().decode(ids);
}

std::string LanguageModel::generate(std::string_view prompt, const Sampling& sampling,
                                    const std::function<void(std::string_view)>& on_text) {
  const bool is_valid = sampling.max_tokens >= 1 && sampling.temperature >= 0 &&
                        sampling.top_k >= 0 && sampling.top_p > 0 && sampling.top_p <= 1;
  if (!is_valid) {
    fail("sampling needs max_tokens >= 1, temperature >= 0, top_k >= 0 and 0 < top_p <= 1");
  }
  Engine& engine = parts_->engine;
  Engine::Task task =
      engine.encode({.conversation = conversation_of(parts_->flags, std::string(prompt)),
                     .max_tokens = sampling.max_tokens,
                     .sampling = {sampling.temperature, sampling.top_k, sampling.top_p},
                     .seed = sampling.seed});
  engine.check(task, "the prompt");
  return engine.generate(std::move(task), on_text).text;
}

}  // namespace bevatron
