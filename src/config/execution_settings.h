#pragma once

#include "comm/mesh.h"
#include "config/deepspeed_file.h"
#include "config/findings.h"
#include "models/execution.h"
#include "models/spec.h"

namespace bevatron {

/// Checks that this build can honour --device and --distributed-backend.
void check_machine(const Flags& flags, Findings& findings);

/// The ranks that tensor and pipeline parallelism leave over become data-parallel replicas.
MeshShape read_mesh(const Flags& flags, int world_size, Findings& findings);

DType read_dtype(const Flags& flags, const DeepSpeedFile& deepspeed, Findings& findings);

/// Also checks that `model` divides over `mesh`.
ExecutionConfig read_execution(const Flags& flags, const DeepSpeedFile& deepspeed,
                               const ModelSpec& model, const MeshShape& mesh, Findings& findings);

}  // namespace bevatron
