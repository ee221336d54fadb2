#pragma once

#include "base/log.h"
#include "comm/mesh.h"

namespace bevatron {

/// For data whose faults show only as it is read. Each replica reads other samples, so its first
/// rank passes on warnings; only the first of all passes on information. `log` must outlive this.
inline Log data_log(const Log& log, const Mesh& mesh) {
  if (mesh.world->rank() == 0) return log;
  if (mesh.tp->rank() != 0 || mesh.pp->rank() != 0) return {};
  return {{}, [&log](std::string_view line) { log.warn("{}", line); }};
}

}  // namespace bevatron
