#pragma once

#include "backend/meta_backend.h"
#include "models/spec.h"
#include "nn/context.h"

namespace bevatron {

/// The tensors that the layers which `build` constructs declare, in that order.
inline std::vector<LogicalTensor> declared_tensors(
    const std::function<void(const LayerContext&)>& build) {
  MetaBackend backend;
  ParamStore params(backend, {});
  const std::unique_ptr<Communicator> alone = make_lone_communicator();
  build({backend, params, TensorParallel(backend, *alone, false)});
  std::vector<LogicalTensor> tensors;
  for (const Param& param : params.params()) {
    for (const auto& [name, rows] : param.spec().segments)
      tensors.push_back({name, {rows, param.spec().cols}});
  }
  return tensors;
}

}  // namespace bevatron
