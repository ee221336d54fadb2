#pragma once

#include "backend/host_backend.h"

namespace bevatron {

/// Every op written as its definition, one element at a time in double precision. Far too slow to
/// train with: it is what the other backends are checked against.
class ReferenceBackend final : public HostBackend {
 public:
  std::string description() const override { return "reference"; }
  DeviceLimits measure_limits(DType /*factors*/) override { return {}; }

  void run_any(AnyOp any) override {
    std::visit([](const auto* op) { op->reference(); }, any);
  }
};

}  // namespace bevatron
