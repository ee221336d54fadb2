#pragma once

#include <functional>

#include "comm/placement.h"
#include "config/flags/flags.h"
#include "infer/engine.h"

namespace bevatron {

/// `load` reads the weights. Call it once what can be checked without them has been, and before the
/// first step.
using EngineWork =
    std::function<int(Engine& engine, Backend& backend, const std::function<void()>& load)>;

/// Makes the Engine that the flags ask for and gives it to `lead`. Under tensor parallelism that
/// happens on the first rank, which the others follow. Returns the exit status.
int run_with_engine(const Flags& flags, const EngineConfig& config, const Log& log,
                    const EngineWork& lead);

/// Nothing where this process has the whole model. One list of flags may serve training too, so a
/// tensor-parallel size without further ranks is no fault.
std::optional<Placement> place_among_ranks(const Flags& flags);

/// `log` on the process that will run `lead`, and silent on the others.
Log leader_log(const Flags& flags, const Log& log);

/// An Engine on this process alone, with its device.
struct LoneEngine {
  LoneEngine(const Flags& flags, const EngineConfig& config, const Log& log);

  std::unique_ptr<Backend> backend;
  Engine engine;
};

}  // namespace bevatron
