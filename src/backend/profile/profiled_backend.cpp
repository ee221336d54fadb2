#include "backend/profile/profiled_backend.h"

#include <initializer_list>

#include "backend/async_backend.h"

namespace bevatron {
namespace {

class ProfiledBackend final : public Backend {
 public:
  ProfiledBackend(Backend& inner, Profile& profile) : inner_(inner), profile_(profile) {
    inner_.log_bursts(profile_.burst_log());
  }
  ~ProfiledBackend() override { inner_.log_bursts(nullptr); }

  std::string description() const override { return inner_.description(); }
  DeviceLimits measure_limits(DType factors) override { return inner_.measure_limits(factors); }
  Tensor empty(DType dtype, Shape shape) override { return inner_.empty(dtype, shape); }
  MemoryUse memory_use() const override { return inner_.memory_use(); }
  int64_t memory_available() const override { return inner_.memory_available(); }
  Tensor upload(const Tensor& host) override { return inner_.upload(host); }
  AsyncBackend* async() override { return inner_.async(); }
  Tensor uploaded_values(const Tensor& tensor) override { return inner_.uploaded_values(tensor); }
  Tensor to_host(const Tensor& tensor) override { return inner_.to_host(tensor); }
  Tensor staging_for(const Tensor& tensor) override { return inner_.staging_for(tensor); }
  Tensor offloaded(DType dtype, Shape shape) override { return inner_.offloaded(dtype, shape); }
  void transfer(const Tensor& from, const Tensor& to) override { inner_.transfer(from, to); }
  void from_host(const Tensor& staging, const Tensor& tensor) override {
    inner_.from_host(staging, tensor);
  }

  void run_any(AnyOp any) override {
    const OpCost cost = std::visit([this](const auto* op) { return cost_of(*op); }, any);
    const AsyncBackend* device = inner_.async();
    if (device != nullptr) device->synchronize();
    const auto start = Profile::Clock::now();
    inner_.run_any(any);
    if (device != nullptr) device->synchronize();
    profile_.add(cost, start, Profile::Clock::now());
  }

 private:
  Backend& inner_;
  Profile& profile_;
};

}  // namespace

std::unique_ptr<Backend> make_profiled_backend(Backend& inner, Profile& profile) {
  return std::make_unique<ProfiledBackend>(inner, profile);
}

}  // namespace bevatron
