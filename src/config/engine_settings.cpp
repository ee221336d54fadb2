#include "config/engine_settings.h"

#include <cmath>

#include "config/execution_settings.h"
#include "config/vision_settings.h"

namespace bevatron {

BatchLimits read_batch_limits(const Flags& flags) {
  return {*flags.integer("--max-batch-sequences"), *flags.integer("--max-batch-tokens"),
          std::llround(std::ceil(flags.real("--cache-memory-gb").value_or(0) * 0x1p30))};
}

MeshShape engine_mesh(const Flags& flags, const EngineConfig& config, int world_size) {
  constexpr std::string_view kRanks = "--tensor-model-parallel-size";
  const ModelSpec& model = config.model;
  MeshShape mesh{.tp = static_cast<int>(*flags.integer(kRanks))};
  if (world_size != mesh.tp) {
    fail<UsageError>("{0} {1} needs exactly {1} ranks here, but there are {2}; give --nproc {1}",
                     kRanks, mesh.tp, world_size);
  }
  if (reads_neighbours(model)) {
    fail<UsageError>(
        "{} {}: a model that attends to retrieved neighbours generates on one rank; remove it",
        kRanks, mesh.tp);
  }
  Findings findings(flags);
  check_tensor_split(model, mesh.tp, findings);
  ExecutionConfig execution = engine_execution(config, mesh);
  read_vision_execution(execution, flags, model, mesh.tp, findings);
  if (model.has_experts()) {
    mesh.experts = ExpertGrid{.tp = mesh.tp};
    if (model.mixture.width % mesh.tp != 0) {
      findings.problem("--moe-ffn-hidden-size {} is not a multiple of {} {}", model.mixture.width,
                       kRanks, mesh.tp);
    }
  }
  findings.finish(Log());
  return mesh;
}

}  // namespace bevatron
