#include "cli/device.h"

#include "backend/cpu/cpu_backend.h"

namespace bevatron {
namespace {

int thread_count(const RuntimeConfig& runtime, const Placement& placement) {
  return runtime.threads > 0 ? runtime.threads : threads_per_rank(placement, process_environment());
}

}  // namespace

std::unique_ptr<Backend> make_backend(const RuntimeConfig& runtime, const Placement& placement) {
  return std::make_unique<cpu::CpuBackend>(thread_count(runtime, placement));
}

std::vector<std::unique_ptr<Backend>> make_backend_variants(const RuntimeConfig& runtime) {
  std::vector<std::unique_ptr<Backend>> backends;
  for (const cpu::Kernels& kernels : cpu::supported_kernels()) {
    backends.push_back(std::make_unique<cpu::CpuBackend>(thread_count(runtime, {}), kernels));
  }
  return backends;
}

}  // namespace bevatron
