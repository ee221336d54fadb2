#include "cli/device.h"

#include "backend/cpu/cpu_backend.h"
#include "cli/simulated_device.h"

namespace bevatron {
namespace {

int thread_count(const RuntimeConfig& runtime, const Placement& placement) {
  return runtime.threads > 0 ? runtime.threads : threads_per_rank(placement, process_environment());
}

}  // namespace

std::unique_ptr<Backend> make_backend(const RuntimeConfig& runtime, DType dtype, const Log& log,
                                      const Placement& placement) {
  auto backend = std::make_unique<cpu::CpuBackend>(thread_count(runtime, placement));
  try {
    if (dtype == DType::bf16 && cpu::Bf16Units::on_this_cpu()) backend->use_bf16_units();
  } catch (const Error& error) {
    log.warn("this CPU's bf16 units stay idle because {}; on Debian, install libdnnl-dev",
             error.what());
  }
  return simulate_device_if_asked(std::move(backend));
}

std::vector<std::unique_ptr<Backend>> make_backend_variants(const RuntimeConfig& runtime,
                                                            const Log& log) {
  std::vector<std::unique_ptr<Backend>> backends;
  for (const cpu::Kernels& kernels : cpu::supported_kernels()) {
    backends.push_back(simulate_device_if_asked(
        std::make_unique<cpu::CpuBackend>(thread_count(runtime, {}), kernels)));
  }
  if (cpu::Bf16Units::on_this_cpu()) backends.push_back(make_backend(runtime, DType::bf16, log));
  return backends;
}

}  // namespace bevatron
