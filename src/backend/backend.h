#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "backend/burst.h"
#include "ops/ops.h"

namespace bevatron {

class AsyncBackend;

struct MemoryUse {
  int64_t in_use = 0;
  int64_t peak = 0;
  int64_t reserved = 0;  ///< Taken from the system so far.
};

/// What a device achieves on work that nothing else holds back.
struct DeviceLimits {
  double flops_per_second = 0;
  double bytes_per_second = 0;
  double fused_flops_per_second = flops_per_second;  ///< Of the units that attention uses.
};

/// A device, with the memory and the fused ops that models are made of. One thread at a time may
/// use a backend, and its tensors must not outlive it.
class Backend : public OpRunner {
 public:
  /// For people: "cpu (2 threads, AVX2)".
  virtual std::string description() const = 0;
  /// For products of that type. It takes a fraction of a second.
  virtual DeviceLimits measure_limits(DType factors) = 0;
  /// From now on, and until it is null, each piece of work for several threads is added to `log`.
  virtual void log_bursts(std::vector<Burst>* /*log*/) {}
  /// Whether attention on bf16 multiplies its weights and their gradients as bf16 too.
  virtual bool rounds_attention_weights() const { return false; }

  /// Null where an op has run by the time it returns; otherwise the way to streams and events.
  virtual AsyncBackend* async() { return nullptr; }

  /// False where ops are only counted. What would follow from their results is then assumed.
  virtual bool computes() const { return true; }

  virtual MemoryUse memory_use() const = 0;
  /// How many more bytes the device could hand out.
  virtual int64_t memory_available() const = 0;

  /// As to_host(), but with no wait for (part of) an int32 upload that no op has written to.
  virtual Tensor uploaded_values(const Tensor& tensor) { return to_host(tensor); }
  /// The values in host memory, once all earlier ops are done. It may be `tensor` itself. The
  /// device falls idle meanwhile, so this has no place in a training step.
  virtual Tensor to_host(const Tensor& tensor) = 0;
  /// Host memory for new values of `tensor`, which take effect with from_host(). It may be `tensor`
  /// itself, so that a CPU reads files straight into place.
  virtual Tensor staging_for(const Tensor& tensor) = 0;
  virtual void from_host(const Tensor& staging, const Tensor& tensor) = 0;

  /// Memory for a vector that is rarely used, in the host where the device has its own. Only
  /// transfer() can reach it.
  virtual Tensor offloaded(DType dtype, Shape shape) { return empty(dtype, shape); }
  /// A copy between (part of) such a tensor and an ordinary one, either way, in order with the ops.
  virtual void transfer(const Tensor& from, const Tensor& to) {
    std::ranges::copy(from.bytes(), to.address());
  }

  template <class Op>
  OpCost cost_of(Op op) {
    for_each_index_list(op, [&](Tensor& indices) { indices = uploaded_values(indices); });
    return op.cost();
  }
};

}  // namespace bevatron
