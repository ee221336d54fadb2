#pragma once

#include <string>

#include "backend/stream.h"

namespace bevatron::cuda {

struct Kernel;

struct GpuProperties {
  std::string name;
  int capability = 0;  ///< 80 for an A100, 90 for an H100.
  int64_t memory = 0;

  bool has_fp8_units() const { return capability >= 89; }
};

/// A device that runs the backend's kernels. The tests have one that is the host.
class Gpu : public Device {
 public:
  virtual const GpuProperties& properties() const = 0;
  virtual int64_t free_memory() const = 0;
  /// Queues it on the compute stream.
  virtual void launch(const Kernel& kernel) = 0;
};

/// The real one with this index, which becomes the calling thread's.
std::unique_ptr<Gpu> open_gpu(int index);

/// For a device_region() that cannot be had, after `taken` bytes that could.
[[noreturn]] void fail_out_of_memory(const Gpu& gpu, int64_t wanted, int64_t taken);

}  // namespace bevatron::cuda
