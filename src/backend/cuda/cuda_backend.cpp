#include "backend/cuda/cuda_backend.h"

#include "base/numbers.h"
#include "base/stopwatch.h"

namespace bevatron::cuda {
namespace {

/// Large enough that regions are few, small enough that little of a GPU goes unused.
constexpr int64_t kRegionBytes = int64_t{1} << 30;

std::unique_ptr<AttentionLibrary> open_attention_library(Gpu& gpu, const Log& log) {
  try {
#if BEVATRON_WITH_CUDNN
    return open_cudnn(gpu.compute().handle());
#else
    fail("this build has no cuDNN for {} (see docs/guides/gpu.md)", gpu.properties().name);
#endif
  } catch (const Error& error) {
    log.warn("attention is composed of separate products, which is slow: {}", error.what());
    return nullptr;
  }
}

}  // namespace

std::unique_ptr<Backend> make_cuda_backend(int index, const CudaOptions& options, const Log& log) {
  const BlasLibrary blas = BlasLibrary::load();
  std::unique_ptr<Gpu> gpu = open_gpu(index);
  std::unique_ptr<AttentionLibrary> attention = open_attention_library(*gpu, log);
  return std::make_unique<CudaBackend>(std::move(gpu), blas, std::move(attention), options, log);
}

std::string build_description() { return BEVATRON_CUDA_BUILD; }

CudaBackend::CudaBackend(std::unique_ptr<Gpu> gpu, const BlasLibrary& blas,
                         std::unique_ptr<AttentionLibrary> attention, const CudaOptions& options,
                         const Log& log)
    : AsyncBackend(std::move(gpu), kRegionBytes),
      site_{*this, dynamic_cast<Gpu&>(device()), log},
      products_(blas, site_, options),
      attention_(std::move(attention), site_, products_, options) {}

CudaBackend::~CudaBackend() {
  try {
    synchronize();          // The plans go before the base class waits.
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a failed GPU runs nothing more.
  }
}

std::string CudaBackend::description() const {
  const GpuProperties& gpu = site_.gpu.properties();
  return fmt::format("cuda, {}, {}, {}", gpu.name, format_bytes(static_cast<double>(gpu.memory)),
                     attention_.description());
}

int64_t CudaBackend::memory_available() const {
  const MemoryUse use = memory_use();
  return site_.gpu.free_memory() + use.reserved - use.in_use;
}

DeviceLimits CudaBackend::measure_limits(DType factors) {
  const auto per_second = [&](const auto& queue) {
    constexpr int kRepeats = 20;
    queue();
    synchronize();
    const Stopwatch stopwatch;
    for (int i = 0; i < kRepeats; ++i) queue();
    synchronize();
    return kRepeats / stopwatch.seconds();
  };
  // Larger than any GPU's cache, and random, since a GPU multiplies zeros at a higher clock.
  constexpr Shape kShape{8192, 8192};
  // 8-bit products are held against the 16-bit units.
  const Tensor x = empty(size_of(factors) == 1 ? DType::bf16 : factors, kShape);
  const Tensor y = empty_like(x);
  run(FillNormal{x, RandomKey{}, 1, 0, 0});
  const double products = per_second([&] { run(Matmul{x, x, y, false, true}); });
  const double passes = per_second([&] { run(DropoutAdd{.x = x, .residual = y, .out = y}); });
  return {products * 2 * static_cast<double>(kShape.count() * kShape.cols),
          passes * 3 * static_cast<double>(x.byte_count())};
}

}  // namespace bevatron::cuda
