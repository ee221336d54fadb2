#include "base/standard_output.h"
#include "cli/commands/commands.h"
#include "cli/engine_ranks.h"
#include "config/serving_settings.h"
#include "serve/server.h"
#include "train/stop_request.h"

namespace bevatron {

int run_serve(const Flags& flags) {
  const Log log = leader_log(flags, Log::diagnostics());
  const ServeConfig config = serve_config(flags, log);
  // A launcher passes a signal on, and the other ranks wait for the first to dismiss them.
  const std::optional<Placement> place = place_among_ranks(flags);
  std::optional<StopRequest> stop;
  if (!place || !place->starts_ranks) stop.emplace(Log());
  if (stop && place && place->rank != 0) stop->arm();
  return run_with_engine(flags, config.engine, log, [&](Engine& engine, Backend&, auto& load) {
    serve::Server server(config.server, engine);
    load();
    stop.value().arm();
    print_result(fmt::format("serving {} at {}\n", config.server.model_name, server.url()));
    server.run([&] { return !stop->requested(); });
    return 0;
  });
}

}  // namespace bevatron
