#include "cli/engine_ranks.h"

#include "cli/ranks.h"
#include "config/device.h"
#include "config/engine_settings.h"
#include "train/memory_check.h"

namespace bevatron {
namespace {

/// The type for which a backend is asked. That leaves oneDNN's bf16 products out, whose sums depend
/// on the number of rows.
constexpr DType kEngineBackendType = DType::f32;

/// `backend`, once the weights are known to fit it.
Backend& with_room_for_weights(Backend& backend, const EngineConfig& config, Mesh mesh,
                               int sharing_ranks) {
  Model unallocated(config.model, engine_execution(config, mesh.shape), backend, mesh);
  check_inference_memory(unallocated, backend, sharing_ranks);
  return backend;
}

}  // namespace

LoneEngine::LoneEngine(const Flags& flags, const EngineConfig& config, const Log& log)
    : backend(make_backend(runtime_config(flags), kEngineBackendType, log)),
      engine(config, with_room_for_weights(*backend, config, {}, 1)) {}

std::optional<Placement> place_among_ranks(const Flags& flags) {
  if (flags.integer("--tensor-model-parallel-size").value_or(1) == 1) return std::nullopt;
  Placement placement = find_placement(runtime_config(flags).launch(), process_environment());
  if (placement.world_size == 1) return std::nullopt;
  return placement;
}

Log leader_log(const Flags& flags, const Log& log) {
  const std::optional<Placement> placement = place_among_ranks(flags);
  return placement && (placement->rank != 0 || placement->starts_ranks) ? Log() : log;
}

int run_with_engine(const Flags& flags, const EngineConfig& config, const Log& log,
                    const EngineWork& lead) {
  if (!place_among_ranks(flags)) {
    if (flags.integer("--tensor-model-parallel-size").value_or(1) > 1 ||
        flags.integer("--nproc").value_or(1) > 1) {
      log.info(
          "the whole model runs in one process; to divide it, give both "
          "--tensor-model-parallel-size N and --nproc N");
    }
    LoneEngine lone(flags, config, log);
    return lead(lone.engine, *lone.backend, [&] { lone.engine.load(log); });
  }
  int status = 0;
  RankCommand command{.notes = log};
  command.configure = [&](int world_size, const Log& /*log*/) {
    return RankNeeds{engine_mesh(flags, config, world_size), kEngineBackendType};
  };
  command.body = [&](Job& job, Backend& backend) {
    const int sharing = job.ranks_sharing_device();
    Engine engine(config, with_room_for_weights(backend, config, job.mesh(), sharing), &job.mesh(),
                  sharing);
    bool is_loaded = false;
    const auto load = [&] {
      if (!std::exchange(is_loaded, true)) engine.load(engine.batcher().leads() ? log : Log());
    };
    if (engine.batcher().leads()) status = lead(engine, backend, load);
    load();  // The ranks do that together.
    if (!engine.batcher().leads()) engine.batcher().follow();
  };
  const int of_job = run_on_ranks(flags, command);
  return of_job != 0 ? of_job : status;
}

}  // namespace bevatron
