#pragma once

#include <limits>

#include "backend/arena.h"
#include "backend/backend.h"

namespace bevatron {

/// What a device sustains, per second.
struct DeviceRates {
  double fp32_flops = 1;
  double half_flops = 1;  ///< With bf16 or fp16 operands.
  double fp8_flops = 1;
  double fused_share = 1;  ///< Of those rates, for products that are fused with other work.
  double bytes = 1;
  double op_seconds = 0;  ///< Added to every op.
  double host_bytes = 0;  ///< To or from the host's memory; 0 if that is the device's own.
};

/// All the ops that a MetaBackend has been given.
struct MetaWork {
  double flops = 0;    ///< Of matrix products.
  double seconds = 0;  ///< Each op takes as long as its FLOPs or its bytes, whichever is longer.
};

/// A backend that computes nothing, and counts the memory and work that a real one would need.
///
/// The host steers by indices and sums, so tensors of int32, int64 and fp64 do have memory: it
/// holds what was uploaded or received, or else zeros. No other tensor's address may be read or
/// written.
class MetaBackend final : public Backend {
 public:
  static constexpr bool has_memory(DType dtype) {
    return dtype == DType::i32 || dtype == DType::i64 || dtype == DType::f64;
  }

  explicit MetaBackend(const DeviceRates& rates = {});

  const MetaWork& work() const { return work_; }

  std::string description() const override { return "meta"; }
  DeviceLimits measure_limits(DType factors) override {
    return {product_rate(factors), rates_.bytes};
  }

  bool computes() const override { return false; }

  Tensor empty(DType dtype, Shape shape) override;
  MemoryUse memory_use() const override { return arena_.use(); }
  int64_t memory_available() const override { return std::numeric_limits<int64_t>::max(); }
  Tensor upload(const Tensor& host) override;
  Tensor to_host(const Tensor& tensor) override;
  Tensor staging_for(const Tensor& tensor) override { return to_host(tensor); }
  void from_host(const Tensor&, const Tensor&) override {}
  Tensor offloaded(DType dtype, Shape shape) override;
  void transfer(const Tensor& from, const Tensor& to) override;
  /// The host's memory that offloaded tensors take.
  int64_t offloaded_bytes() const { return host_.use().peak; }

  void run_any(AnyOp any) override;

 private:
  double product_rate(DType factors) const;

  DeviceRates rates_;
  Arena arena_;
  Arena host_;
  MetaWork work_;
};

}  // namespace bevatron
