#include <optional>

#include "cli/commands/commands.h"
#include "cli/config/configs.h"
#include "cli/ranks.h"
#include "train/trainer.h"

namespace bevatron {

int run_train(const Flags& flags) {
  const auto started = std::chrono::steady_clock::now();
  const Log console = Log::console();
  TrainConfig config;
  std::optional<StopRequest> stop;
  RankCommand command{.notes = console};
  command.configure = [&](int world_size, const Log& log) {
    config = train_config(flags, world_size, log);
    return config.mesh;
  };
  command.prepare = [&] {
    if (config.save) stop.emplace(console);
  };
  command.body = [&](Job& job, Backend& backend) {
    train(config, {backend, job.mesh(), job.placement().local_size, console,
                   stop ? &*stop : nullptr, started});
  };
  return run_on_ranks(flags, command);
}

}  // namespace bevatron
