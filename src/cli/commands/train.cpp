#include "cli/commands/train.h"

#include <atomic>
#include <optional>

#include "backend/profile/profiled_backend.h"
#include "cli/commands/commands.h"
#include "cli/ranks.h"
#include "config/configs.h"
#include "train/trainer.h"

namespace bevatron {
namespace {

void train_with_profile_if_asked(const Flags& flags, const TrainConfig& config,
                                 const TrainSite& site) {
  const int64_t level = *flags.integer("--timing-log-level");
  const bool traces = !flags.text("--trace-file").empty();
  if (level == 0 && !traces) return train(config, site);

  const int rank = site.mesh.world->rank();
  std::optional<AtomicFile> trace;
  if (traces) trace.emplace(trace_file_of(flags, rank));
  const Profile::Trace detail = level > 1 ? Profile::Trace::tasks : Profile::Trace::ops;
  Profile profile(traces ? detail : Profile::Trace::none);
  const auto backend = make_profiled_backend(site.backend, profile);
  train(config, {*backend, site.mesh, site.sharing_ranks, site.log, site.stop, site.since_start,
                 [&] { profile.end_step(); }});
  if (trace) {
    trace->file().write(profile.trace(rank));
    trace->commit();
  }
  if (level > 0 && rank == 0) site.log.info("{}", profile.table(site.backend, level > 1));
}

}  // namespace

int run_train(const Flags& flags) {
  TrainConfig config;
  return train_as_told(flags, config);
}

int train_as_told(const Flags& flags, TrainConfig& config) {
  const Stopwatch since_start;
  const Log console = Log::console();
  std::atomic<bool> is_first_rank = false;  // Every rank gets the signal, and one says so.
  const Log::Sink say_once = [&](std::string_view line) {
    if (is_first_rank) console.info("{}", line);
  };
  std::optional<StopRequest> stop;
  RankCommand command{.notes = console};
  command.configure = [&](int world_size, const Log& log) {
    config = train_config(flags, world_size, log);
    check_data_present(config);
    return RankNeeds{config.mesh, config.execution.dtype};
  };
  command.prepare = [&] {
    if (config.save) stop.emplace(Log(say_once, say_once));
  };
  command.body = [&](Job& job, Backend& backend) {
    is_first_rank = job.mesh().world->rank() == 0;
    if (stop) stop->arm();
    train_with_profile_if_asked(flags, config,
                                {backend, job.mesh(), job.ranks_sharing_device(), console,
                                 stop ? &*stop : nullptr, since_start});
  };
  return run_on_ranks(flags, command);
}

}  // namespace bevatron
