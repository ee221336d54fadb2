#include "config/serving_settings.h"

#include <algorithm>

#include "config/configs.h"
#include "config/execution_settings.h"
#include "config/loading.h"
#include "serve/guard.h"

namespace bevatron {
namespace {

constexpr const char* kApiKeyVariable = "BEVATRON_API_KEY";

/// No message may show it.
std::string read_api_key(const Flags& flags, Findings& findings) {
  const bool is_given = flags.has("--api-key");
  std::string key = is_given ? flags.text("--api-key") : process_environment()[kApiKeyVariable];
  // The library takes '%' in a header to begin an escape.
  const auto can_be_sent = [](char letter) {
    return letter > ' ' && letter < 127 && letter != '%';
  };
  if ((is_given && key.empty()) || key.size() > 1024 || !std::ranges::all_of(key, can_be_sent)) {
    findings.problem("{} must be 1 to 1,024 characters of ASCII, without spaces or '%'",
                     is_given ? "--api-key" : kApiKeyVariable);
  }
  return key;
}

/// A hub's name as it is, and of a folder only the last part, which tells a client nothing about
/// this machine.
std::string default_model_name(const Flags& flags) {
  std::string given = flags.text(flags.has("--load") ? "--load" : "--lora-adapter");
  if (std::error_code ignored; !std::filesystem::exists(given, ignored)) return given;
  const Path path = std::filesystem::absolute(given).lexically_normal();
  return (path.has_filename() ? path : path.parent_path()).filename();
}

EngineConfig read_served_model(const Flags& flags, Findings& findings, const Log& log) {
  check_machine(flags, findings);
  if (!findings.clean()) findings.finish(log);  // Before any download.
  EngineConfig config = read_engine(flags, read_required_source(flags, findings, log), findings);
  if (reads_neighbours(config.model)) {
    findings.problem("`bevatron {}` retrieves no neighbours for a Retro model; use `generate`",
                     spec_of(flags.command()).name);
  }
  return config;
}

}  // namespace

ServeConfig serve_config(const Flags& flags, const Log& log) {
  Findings findings(flags);
  serve::ServerConfig server{
      .host = flags.text("--host"),
      .port = static_cast<int>(*flags.integer("--port")),
      .api_key = read_api_key(flags, findings),
      .checks_model_name = flags.has("--served-model-name"),
      .max_body_bytes = static_cast<int64_t>(*flags.real("--max-body-mb") * 0x1p20),
      .max_requests = *flags.integer("--max-requests"),
      .max_tokens = flags.integer("--max-answer-tokens").value_or(INT32_MAX)};
  if (flags.has("--seed")) server.seed = *flags.integer("--seed");
  if (!serve::is_loopback(server.host) && server.api_key.empty()) {
    findings.problem(
        "--host {} is no loopback address, so others could use the model; set a key with --api-key "
        "or {}",
        server.host, kApiKeyVariable);
  }
  if (!serve::is_loopback(server.host)) {
    findings.warn("the key and the texts cross the network unencrypted, unless a proxy adds TLS");
  } else if (server.host.find_first_of(".:") == std::string::npos) {
    server.host = "127.0.0.1";  // Whatever the resolver would make of "localhost".
  }
  ServeConfig config{read_served_model(flags, findings, log), std::move(server)};
  config.server.model_name = config.server.checks_model_name ? flags.text("--served-model-name")
                                                             : default_model_name(flags);
  findings.finish(log);
  return config;
}

ChatConfig chat_config(const Flags& flags, const Log& log) {
  Findings findings(flags);
  const std::vector<std::string> images = flags.list("--image");
  ChatConfig config{.engine = read_served_model(flags, findings, log),
                    .opening = {.images = {images.begin(), images.end()},
                                .max_tokens = flags.integer("--tokens").value_or(INT32_MAX),
                                .sampling = {*flags.real("--temperature"),
                                             *flags.integer("--top-k"), *flags.real("--top-p")},
                                .seed = static_cast<uint64_t>(*flags.integer("--seed"))},
                    .json = flags.has("--json")};
  if (flags.has("--system-prompt"))
    config.opening.conversation.push_back({Role::system, flags.text("--system-prompt")});
  if (!config.engine.converses() && findings.clean()) {
    findings.problem(
        "the model has no chat format; name one with --sft-template, or let `bevatron "
        "generate` continue a text");
  }
  if (!images.empty() && !config.engine.model.vision)
    findings.problem("--image needs an image model, but this one has no vision tower");
  findings.finish(log);
  return config;
}

}  // namespace bevatron
