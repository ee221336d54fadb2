#include "serve/server.h"

#include <cerrno>
#include <ctime>
#include <random>

#include "base/numbers.h"
#include "base/shared_library.h"
#include "base/text.h"
#include "serve/api_error.h"
#include "serve/completion.h"
#include "serve/guard.h"

namespace bevatron::serve {
namespace {

constexpr std::string_view kCompletionsPath = "/v1/completions";
constexpr std::string_view kChatPath = "/v1/chat/completions";
constexpr std::string_view kModelsPath = "/v1/models";
/// For the clients that are still sending, or are being refused.
constexpr int64_t kSpareConnections = 512;
/// The prompts of all requests may take so many times the largest body.
constexpr int64_t kBodiesOfPrompts = 128;

/// Makes an answer of what `work` throws.
auto answering_errors(const auto& work) -> decltype(work()) {
  const auto answer_of = [](const ApiError& error) {
    return HttpAnswer{error.status(), error.json()};
  };
  try {
    return work();
  } catch (const ApiError& error) {
    return answer_of(error);
  } catch (const Error& error) {
    const bool is_ours = std::string_view(error.what()).starts_with("internal error");
    return answer_of(ApiError(is_ours ? 500 : 400, error.what()));
  }
}

uint64_t fresh_number() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>()(device);
}

class HeldSemaphore {
 public:
  explicit HeldSemaphore(std::counting_semaphore<>& semaphore) : semaphore_(semaphore) {
    semaphore_.acquire();
  }
  HeldSemaphore(const HeldSemaphore&) = delete;
  HeldSemaphore& operator=(const HeldSemaphore&) = delete;
  ~HeldSemaphore() { semaphore_.release(); }

 private:
  std::counting_semaphore<>& semaphore_;
};

}  // namespace

Server::Server(ServerConfig config, Engine& engine)
    : config_(std::move(config)),
      engine_(engine),
      prompter_(engine, config_.max_tokens),
      dispatcher_(engine.batcher(),
                  {.requests = config_.max_requests,
                   .sequences_each = ceil_div(engine.config().limits.max_sequences, 2),
                   .prompt_bytes = kBodiesOfPrompts * config_.max_body_bytes}),
      started_(std::time(nullptr)),
      listener_(BEVATRON_SYMBOL(SharedLibrary{kHttpPlugin}, bevatron_make_http_listener)()) {
  require(is_loopback(config_.host) || !config_.api_key.empty(), "only loopback needs no key");
  const int port = listener_->bind(config_.host, config_.port);
  if (const int reason = errno; port < 0) {
    fail("cannot listen on --host {} --port {}: {}; choose another", config_.host, config_.port,
         reason != 0 ? system_message(reason) : "it is no address of this machine");
  }
  config_.port = port;
}

std::string Server::url() const {
  const std::string& host = config_.host;
  return fmt::format("http://{}:{}/v1", host.find(':') == host.npos ? host : "[" + host + "]",
                     config_.port);
}

void Server::run(const std::function<bool()>& carry_on) {
  listener_->start(*this, {config_.max_body_bytes, config_.max_requests + kSpareConnections});
  dispatcher_.run(carry_on);
}

std::optional<HttpAnswer> Server::answer_head(const HttpHead& head) {
  return answering_errors([&]() -> std::optional<HttpAnswer> {
    check_caller(head, config_.api_key);
    const bool generates = head.path == kCompletionsPath || head.path == kChatPath;
    const std::string description = generates ? "" : describe(head.path);
    if (const char* method = generates ? "POST" : "GET"; head.method != method)
      throw ApiError(405, fmt::format("{} takes only {}", excerpt(head.path), method));
    if (!generates) return HttpAnswer{.body = description};
    check_body(head, config_.max_body_bytes);
    return std::nullopt;
  });
}

std::string Server::describe(const std::string& path) const {
  if (path == "/health") {
    const auto [requests, running, waiting, computed] = dispatcher_.load();
    return fmt::format(R"({{"requests":{},"running":{},"waiting":{},"computed_tokens":{}}})",
                       requests, running, waiting, computed);
  }
  std::string model = fmt::format(
      R"({{"id":{},"object":"model","created":{},"owned_by":"bevatron","max_model_len":{}}})",
      json_quoted(config_.model_name), started_, engine_.batcher().context());
  if (path == kModelsPath) return fmt::format(R"({{"object":"list","data":[{}]}})", model);
  if (path.starts_with(kModelsPath) && path[kModelsPath.size()] == '/') {
    check_model_name(path.substr(kModelsPath.size() + 1));
    return model;
  }
  throw ApiError(404, fmt::format("there is nothing at {}; this server has {}, {}, {} and /health",
                                  excerpt(path), kChatPath, kCompletionsPath, kModelsPath));
}

void Server::check_model_name(const std::string& name) const {
  if (name == config_.model_name) return;
  throw ApiError(404,
                 fmt::format("the model {} does not exist; this server has {}", excerpt(name),
                             excerpt(config_.model_name)),
                 "model", "model_not_found");
}

HttpAnswer Server::answer(const HttpHead& head, std::string body,
                          std::function<bool()> client_left) {
  return answering_errors([&] {
    auto ticket = std::make_unique<Dispatcher::Ticket>(dispatcher_);
    std::optional<HeldSemaphore> turn(std::in_place, preparing_);
    ApiRequest request =
        read_api_request(std::string(std::move(body)),
                         head.path == kChatPath ? Endpoint::chat : Endpoint::completions);
    if (config_.checks_model_name && !request.model.empty()) check_model_name(request.model);
    std::vector<TokenRequest> sequences = prompter_.sequences_of(
        request, request.seed.value_or(config_.seed.value_or(fresh_number())));
    const bool streams = request.streams;
    const auto completion =
        std::make_shared<Completion>(std::move(request), std::move(sequences), std::move(ticket),
                                     Completion::Setting{engine_.tokenizer(), config_.model_name,
                                                         fresh_number(), std::move(client_left)});
    turn.reset();
    if (!streams) return HttpAnswer{.body = completion->whole()};
    return HttpAnswer{.events = [completion] { return completion->next_events(); }};
  });
}

HttpAnswer Server::refusal(int status) {
  return answering_errors([&]() -> HttpAnswer {
    switch (status) {
      case 408:
        throw ApiError(status, fmt::format("the head must arrive within {} seconds, and the body "
                                           "within {}",
                                           HttpLimits::kHeadSeconds, HttpLimits::kBodySeconds));
      case 413: refuse_large_body(config_.max_body_bytes);
      case 429:
        throw ApiError(status, "the server holds too many large bodies; try again shortly", {},
                       "rate_limit_exceeded");
      case 414:
      case 431: throw ApiError(status, "the request's path or headers are too long");
      case 500: throw ApiError(status, "the server failed on this request; it may lack memory");
      default: throw ApiError(status, "the request is not valid HTTP, or a header is too long");
    }
  });
}

}  // namespace bevatron::serve
