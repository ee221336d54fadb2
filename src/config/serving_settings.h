#pragma once

#include "config/flags/flags.h"
#include "infer/engine.h"
#include "serve/server_config.h"

// As the functions of configs.h.

namespace bevatron {

struct ServeConfig {
  EngineConfig engine;
  serve::ServerConfig server;
};

ServeConfig serve_config(const Flags& flags, const Log& log);

struct ChatConfig {
  EngineConfig engine;
  TextRequest opening;  ///< With no turn but the system's.
  bool json = false;
};

ChatConfig chat_config(const Flags& flags, const Log& log);

}  // namespace bevatron
