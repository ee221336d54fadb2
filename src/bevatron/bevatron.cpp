#include "bevatron/bevatron.h"

#include <algorithm>

#include "base/error.h"
#include "cli/engine_ranks.h"
#include "cli/program.h"
#include "cli/version.h"
#include "config/configs.h"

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

struct LanguageModel::Parts : LoneEngine {
  Parts(Flags given, const EngineConfig& config, const Log& log)
      : LoneEngine(given, config, log), flags(std::move(given)) {
    engine.load(log);
  }

  TokenRequest request_for(std::string_view prompt, const Sampling& sampling,
                           std::string_view name) const {
    if (sampling.max_tokens < 1) fail("sampling needs max_tokens >= 1");
    TokenRequest request =
        engine.encode({.conversation = conversation_of(flags, std::string(prompt)),
                       .max_tokens = sampling.max_tokens,
                       .sampling = {sampling.temperature, sampling.top_k, sampling.top_p},
                       .seed = sampling.seed});
    engine.batcher().check(request, name);
    return request;
  }

  Flags flags;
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
  return parts_->engine.generate(parts_->request_for(prompt, sampling, "the prompt"), on_text).text;
}

std::vector<std::string> LanguageModel::generate_batch(const std::vector<std::string>& prompts,
                                                       const Sampling& sampling) {
  std::vector<TokenRequest> requests;
  requests.reserve(prompts.size());
  for (const std::string& prompt : prompts)
    requests.push_back(
        parts_->request_for(prompt, sampling, fmt::format("prompts[{}]", requests.size())));
  std::vector<std::string> texts;
  auto next = requests.begin();
  parts_->engine.generate_all(
      [&] { return next != requests.end() ? std::optional(std::move(*next++)) : std::nullopt; },
      [&](Reply reply) { texts.push_back(std::move(reply.text)); });
  return texts;
}

}  // namespace bevatron
