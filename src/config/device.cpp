#include "config/device.h"

#include "backend/cpu/cpu_backend.h"
#include "backend/cuda/gpus.h"
#include "backend/deferred/deferred_backend.h"

namespace bevatron {
namespace {

/// `host` itself or, if BEVATRON_SIMULATED_DEVICE is set, a deferred device that computes with it.
/// The variable's value seeds the order of the device's work.
std::unique_ptr<Backend> simulate_device_if_asked(std::unique_ptr<Backend> host) {
  const std::string seed = process_environment()["BEVATRON_SIMULATED_DEVICE"];
  if (seed.empty()) return host;
  return deferred::make_backend(
      std::move(host), {std::make_shared<deferred::Scheduler>(RandomKey{}.with(seed).value)});
}

int thread_count(const RuntimeConfig& runtime, const Placement& placement) {
  return runtime.threads > 0 ? runtime.threads : threads_per_rank(placement, process_environment());
}

/// How many GPUs the run may use; 0 means that it runs on the CPU.
int chosen_gpus(DeviceChoice choice, const Log& log) {
  if (choice == DeviceChoice::cpu) return 0;
  const cuda::GpuSurvey gpus = cuda::survey_gpus();
  if (choice == DeviceChoice::cuda) {
    if (gpus.count == 0) fail<UsageError>("--device cuda: {}; use --device cpu", gpus.why_none);
  } else if (gpus.count > 0) {
    log.info("--device auto picks cuda, with {} GPU{} here", gpus.count, gpus.count > 1 ? "s" : "");
  } else if (gpus.goes_unused) {
    log.warn("--device auto picks cpu, since {}", gpus.why_none);
  } else {
    log.info("--device auto picks cpu, since {}", gpus.why_none);
  }
  return gpus.count;
}

std::unique_ptr<Backend> make_gpu_backend(int index, const cuda::CudaOptions& options,
                                          const Log& log) {
  try {
    return cuda::make_cuda_backend(index, options, log);
  } catch (const Error& error) {
    fail("cannot use GPU {}: {}. To do without it, use --device cpu", index, error.what());
  }
}

std::unique_ptr<Backend> make_cpu_backend(int threads, DType dtype, const Log& log) {
  auto backend = std::make_unique<cpu::CpuBackend>(threads);
  try {
    if (dtype == DType::bf16 && cpu::Bf16Units::on_this_cpu()) backend->use_bf16_units();
  } catch (const Error& error) {
    log.warn("this CPU's bf16 units stay idle because {}", error.what());
  }
  return simulate_device_if_asked(std::move(backend));
}

}  // namespace

std::unique_ptr<Backend> make_backend(const RuntimeConfig& runtime, DType dtype, const Log& log,
                                      const Placement& placement) {
  const int gpus = chosen_gpus(runtime.device, log);
  if (gpus == 0) return make_cpu_backend(thread_count(runtime, placement), dtype, log);
  // A launcher may show each rank only its own GPU.
  return make_gpu_backend(placement.local_rank % gpus, {runtime.deterministic}, log);
}

SelftestSubjects selftest_subjects(const RuntimeConfig& runtime, const Log& log) {
  std::vector<std::unique_ptr<Backend>> backends;
  if (chosen_gpus(runtime.device, log) > 0) {
    backends.push_back(make_gpu_backend(0, {runtime.deterministic, false}, log));
    return {std::move(backends), cuda::gpu_checks(), true};
  }
  const int threads = thread_count(runtime, {});
  for (const cpu::Kernels& kernels : cpu::supported_kernels()) {
    auto backend = std::make_unique<cpu::CpuBackend>(threads, kernels);
    backend->poison_scratch();
    backends.push_back(simulate_device_if_asked(std::move(backend)));
  }
  if (cpu::Bf16Units::on_this_cpu()) {
    backends.push_back(make_cpu_backend(threads, DType::bf16, log));
  }
  return {std::move(backends), all_checks()};
}

}  // namespace bevatron
