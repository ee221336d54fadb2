#pragma once

#include "backend/arena.h"
#include "backend/backend.h"

namespace bevatron {

/// Fresh memory in whole huge pages. Throws OutOfMemory.
std::shared_ptr<std::byte> map_host_memory(int64_t bytes);

/// The memory side of a backend whose tensors live in the host's memory.
class HostBackend : public Backend {
 public:
  HostBackend();

  Tensor empty(DType dtype, Shape shape) final { return arena_.allocate(dtype, shape); }
  MemoryUse memory_use() const final { return arena_.use(); }
  int64_t memory_available() const final;
  Tensor upload(const Tensor& host) final;
  Tensor to_host(const Tensor& tensor) final { return tensor; }
  Tensor staging_for(const Tensor& tensor) final { return tensor; }
  void from_host(const Tensor& /*staging*/, const Tensor& /*tensor*/) final {}

 private:
  Arena arena_;
};

}  // namespace bevatron
