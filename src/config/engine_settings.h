#pragma once

#include "config/findings.h"
#include "infer/engine.h"

namespace bevatron {

BatchLimits read_batch_limits(const Flags& flags);

/// The ranks that share an Engine's model, in a job of `world_size`.
MeshShape engine_mesh(const Flags& flags, const EngineConfig& config, int world_size);

}  // namespace bevatron
