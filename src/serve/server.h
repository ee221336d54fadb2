#pragma once

#include <functional>
#include <memory>
#include <semaphore>
#include <string>

#include "serve/dispatcher.h"
#include "serve/http_plugin.h"
#include "serve/prompter.h"
#include "serve/server_config.h"

namespace bevatron::serve {

/// OpenAI's interface over an Engine.
class Server final : private HttpHandler {
 public:
  /// Takes the port at once, before the engine has its weights. Clients wait until run().
  Server(ServerConfig config, Engine& engine);

  /// "http://127.0.0.1:8000/v1"
  std::string url() const;
  /// Serves, and runs the model on the calling thread, until `carry_on` is false.
  void run(const std::function<bool()>& carry_on);

 private:
  std::optional<HttpAnswer> answer_head(const HttpHead& head) override;
  HttpAnswer answer(const HttpHead& head, std::string body,
                    std::function<bool()> client_left) override;
  HttpAnswer refusal(int status) override;

  /// The JSON for a GET.
  std::string describe(const std::string& path) const;
  void check_model_name(const std::string& name) const;

  ServerConfig config_;
  Engine& engine_;
  Prompter prompter_;
  Dispatcher dispatcher_;
  int64_t started_;
  /// Parsing, tokenizing and decoding take many times a body's memory, so few do it at once.
  std::counting_semaphore<> preparing_{2};
  std::unique_ptr<HttpListener> listener_;  ///< Last, since its threads use all the rest.
};

}  // namespace bevatron::serve
