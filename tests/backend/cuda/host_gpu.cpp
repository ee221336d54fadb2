#include "backend/cuda/host_gpu.h"

#include <cstring>

#include "backend/host_backend.h"
#include "tensor/host.h"

namespace bevatron::cuda {
namespace {

std::shared_ptr<std::byte> allocate(int64_t bytes) {
  constexpr std::align_val_t kAlignment{Arena::kAlignment};
  return {static_cast<std::byte*>(::operator new(bytes, kAlignment)),
          [](std::byte* data) { ::operator delete(data, kAlignment); }};
}

class HostEvent final : public Event {
 public:
  explicit HostEvent(HostMachine& machine) : machine_(machine) {}
  bool done() const override { return true; }
  void wait() const override { ++machine_.waits; }

 private:
  HostMachine& machine_;
};

class HostStream final : public Stream {
 public:
  explicit HostStream(HostMachine& machine) : machine_(machine) {}
  std::shared_ptr<Event> record() override { return std::make_shared<HostEvent>(machine_); }
  void wait(const Event& /*event*/) override {}
  void copy(const Tensor& from, const Tensor& to) override {
    ++machine_.copies;
    copy_on_host(from, to);
  }
  void* handle() override { return this; }

 private:
  HostMachine& machine_;
};

class HostGpu : public Gpu {
 public:
  explicit HostGpu(HostMachine& machine)
      : machine_(machine),
        properties_{"the host", machine.capability, 1 << 30},
        compute_(machine) {}

  const GpuProperties& properties() const override { return properties_; }
  int64_t free_memory() const override { return properties_.memory; }
  std::string identity() const override { return "host"; }
  Stream& compute() override { return compute_; }
  std::unique_ptr<Stream> make_stream() override { return std::make_unique<HostStream>(machine_); }
  std::shared_ptr<std::byte> device_region(int64_t bytes) override { return allocate(bytes); }
  std::shared_ptr<std::byte> pinned_region(int64_t bytes) override { return allocate(bytes); }

  void launch(const Kernel& kernel) override {
    const std::string name = run_on_host(kernel);
    if (!name.empty()) machine_.kernels_run.insert(name);
  }

 private:
  HostMachine& machine_;
  GpuProperties properties_;
  HostStream compute_;
};

class IdleGpu final : public HostGpu {
 public:
  explicit IdleGpu(HostMachine& machine) : HostGpu(machine), launches_(machine.launches) {}

  std::shared_ptr<std::byte> device_region(int64_t bytes) override {
    return map_host_memory(bytes);
  }
  void launch(const Kernel& /*kernel*/) override { ++launches_; }

 private:
  int& launches_;
};

class BackendOnHost final : public CudaBackend {
 public:
  using CudaBackend::CudaBackend;

  Tensor empty(DType dtype, Shape shape) override {
    const int64_t bytes = shape.count() * size_of(dtype);
    const std::shared_ptr<std::byte> storage = allocate(bytes);
    std::memset(storage.get(), 0xFF, bytes);
    return {storage, storage.get(), dtype, shape};
  }

  Tensor upload(const Tensor& host) override {
    if (host.dtype() == DType::i32) return CudaBackend::upload(host);  // For uploaded_values().
    Tensor tensor = empty(host.dtype(), host.shape());
    copy_on_host(host, tensor);
    return tensor;
  }
};

}  // namespace

std::unique_ptr<Backend> make_host_backend(HostMachine& machine, const CudaOptions& options) {
  return std::make_unique<BackendOnHost>(std::make_unique<HostGpu>(machine), host_blas(machine),
                                         machine.has_cudnn ? host_cudnn(machine) : nullptr, options,
                                         machine.log.log());
}

std::unique_ptr<Backend> make_idle_backend(HostMachine& machine) {
  return std::make_unique<CudaBackend>(std::make_unique<IdleGpu>(machine), host_blas(machine),
                                       host_cudnn(machine), CudaOptions{.may_fall_back = false},
                                       machine.log.log());
}

}  // namespace bevatron::cuda
