#pragma once

#include <functional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "backend/cuda/cuda_backend.h"
#include "support/messages.h"

// The CUDA backend as it ships, over stand-ins for the three things that need a GPU: the launcher,
// cuBLASLt's kernels and cuDNN's. They follow NVIDIA's documentation and refuse what it forbids.

namespace bevatron::cuda {

/// What the stand-ins do wrong, and what they have been asked.
struct HostMachine {
  int capability = 90;
  bool has_cudnn = true;
  enum class Fault {
    none,
    blas_ignores_beta,
    blas_has_only_fp32,
    blas_has_no_batches,
    cudnn_refuses,
    cudnn_ignores_mask,
    cudnn_ignores_window,
    cudnn_ignores_scale,
    cudnn_makes_one_nan,
    cudnn_drops_others_backward,
  };
  Fault fault = Fault::none;

  std::set<std::string> kernels_run;
  int launches = 0;
  int copies = 0;
  int fp8_products = 0;
  int quick_products = 0;  ///< Those with FAST_ACCUM.
  int waits = 0;
  std::vector<AttentionShape> plans;
  int fused_calls = 0;
  test::RecordedLog log;

  /// So many bytes of device memory; null if absent.
  using Operand = std::pair<const void*, int64_t>;
  /// How a library's `call` puts its work onto a stream. By default the work runs at once.
  std::function<void(const char* call, void* stream, std::span<const Operand>,
                     const std::function<void()>& work)>
      queue = [](const char*, void*, std::span<const Operand>, const auto& work) { work(); };
};

/// Every tensor is its own allocation, so that AddressSanitizer sees its ends, and starts as NaN.
std::unique_ptr<Backend> make_host_backend(HostMachine& machine, const CudaOptions& options = {});

/// One that only counts what it is asked, so a model of any size takes no time and no memory. All
/// that its ops would write stays zero. The machine's `queue` decides about the libraries' work.
std::unique_ptr<Backend> make_idle_backend(HostMachine& machine);

/// Runs a kernel now. Returns the name of its body and access, or nothing if it had no work.
std::string run_on_host(const Kernel& kernel);
/// All that run_on_host() can return: one name for each kernel that nvcc compiles.
std::set<std::string> all_kernel_names();

/// The real library's descriptors, with products on the host. One machine at a time can have it.
BlasLibrary host_blas(HostMachine& machine);
std::unique_ptr<AttentionLibrary> host_cudnn(HostMachine& machine, void* stream = nullptr);

}  // namespace bevatron::cuda
