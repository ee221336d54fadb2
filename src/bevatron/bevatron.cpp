#include "bevatron/bevatron.h"

#include <algorithm>

#include "base/error.h"
#include "cli/program.h"
#include "cli/version.h"
#include "config/configs.h"
#include "config/device.h"
#include "config/text_request.h"
#include "formats/loading.h"
#include "train/memory_check.h"

namespace bevatron {
namespace {

GenerateConfig text_model_config(const Flags& flags, const Log& log) {
  GenerateConfig config = generate_config(flags, log);
  if (config.model.retro || config.model.vision) {
    fail(
        "{} reads neighbours or images, which LanguageModel cannot give it; use `bevatron "
        "generate`",
        flags.text("--load"));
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
  Parts(const Flags& flags, const Log& log)
      : config(text_model_config(flags, log)),
        tokenizer(make_tokenizer(config.tokenizer)),
        backend(make_backend(runtime_config(flags), config.dtype, log)),
        model(config.model, {.dtype = config.dtype}, *backend, mesh) {
    check_inference_memory(model, *backend, 1);
    load_for_inference(model, config.candidates, *backend, *mesh.world, log);
  }

  GenerateConfig config;
  std::unique_ptr<Tokenizer> tokenizer;
  std::unique_ptr<Backend> backend;
  Mesh mesh;
  Model model;
};

LanguageModel::LanguageModel(const std::string& checkpoint, std::vector<std::string> flags) {
  flags.insert(flags.end(), {"--load=" + checkpoint, "--prompt="});
  parts_ = std::make_unique<Parts>(Flags(Command::generate, std::move(flags)), Log::diagnostics());
}

LanguageModel::LanguageModel(LanguageModel&& other) noexcept = default;
LanguageModel& LanguageModel::operator=(LanguageModel&& other) noexcept = default;
LanguageModel::~LanguageModel() = default;

std::vector<int32_t> LanguageModel::encode(std::string_view text) const {
  std::vector<int32_t> ids;
  parts_->tokenizer->encode(text, ids);
  return ids;
}

std::string LanguageModel::decode(const std::vector<int32_t>& ids) const {
  const int64_t size = parts_->tokenizer->vocab_size();
  const auto stray = std::ranges::find_if(ids, [&](int32_t id) { return id < 0 || id >= size; });
  if (stray != ids.end()) fail("{} is no token id; they go from 0 to {}", *stray, size - 1);
  return parts_->tokenizer->decode(ids);
}

std::string LanguageModel::generate(std::string_view prompt, const Sampling& sampling,
                                    const std::function<void(std::string_view)>& on_text) {
  const bool is_valid = sampling.max_tokens >= 1 && sampling.temperature >= 0 &&
                        sampling.top_k >= 0 && sampling.top_p > 0 && sampling.top_p <= 1;
  if (!is_valid) {
    fail("sampling needs max_tokens >= 1, temperature >= 0, top_k >= 0 and 0 < top_p <= 1");
  }
  GenerateConfig& config = parts_->config;
  config.prompt = config.conversation.back().content = prompt;
  config.tokens = sampling.max_tokens;
  config.temperature = sampling.temperature;
  config.top_k = sampling.top_k;
  config.top_p = sampling.top_p;
  config.seed = sampling.seed;
  TextRequest request = text_request(config, *parts_->tokenizer);
  fit_to_context(request, config, "the prompt");
  std::string text;
  bevatron::generate(parts_->model, *parts_->backend, request.prompt, request.generation,
                     [&](int32_t id) {
                       if (request.generation.stops_at(id)) return;
                       const std::string piece = decode({id});
                       text += piece;
                       if (on_text) on_text(piece);
                     });
  return text;
}

}  // namespace bevatron
