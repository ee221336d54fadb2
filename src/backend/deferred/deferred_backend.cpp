#include "backend/deferred/deferred_backend.h"

#include <algorithm>

namespace bevatron::deferred {
namespace {

constexpr int64_t kRegionBytes = int64_t{1} << 20;

/// `tensor`, such that `action` runs just before its memory is given back.
Tensor on_drop(const Tensor& tensor, std::function<void()> action) {
  std::shared_ptr<void> storage(tensor.address(),
                                [tensor, action = std::move(action)](void*) { action(); });
  return {std::move(storage), tensor.address(), tensor.dtype(), tensor.shape()};
}

class DeferredBackend final : public AsyncBackend {
 public:
  explicit DeferredBackend(std::unique_ptr<DeferredDevice> device)
      : AsyncBackend(std::move(device), kRegionBytes) {}

  std::string description() const override {
    return "simulated device on " + own().executor().description();
  }
  DeviceLimits measure_limits(DType factors) override {
    synchronize();
    return own().executor().measure_limits(factors);
  }
  bool rounds_attention_weights() const override {
    return own().executor().rounds_attention_weights();
  }
  int64_t memory_available() const override { return own().executor().memory_available(); }

  Tensor empty(DType dtype, Shape shape) override {
    return poisoned_on_drop(AsyncBackend::empty(dtype, shape));
  }
  Tensor upload(const Tensor& host) override {
    return poisoned_on_drop(AsyncBackend::upload(host));
  }
  Tensor pinned(DType dtype, Shape shape) override {
    const Tensor tensor = AsyncBackend::pinned(dtype, shape);
    return on_drop(tensor, [bytes = tensor.bytes()] { poison(bytes); });
  }

  void run_any(AnyOp any) override {
    std::visit([this](const auto* op) { defer(*op); }, any);
  }

 private:
  DeferredDevice& own() const { return dynamic_cast<DeferredDevice&>(device()); }

  /// A tensor that the op's operands() leave out faults when the op runs.
  template <class Op>
  void defer(Op op) {
    for_each_index_list(op, [this](const Tensor& indices) { read_on_host(indices); });
    for_each_tensor(op, [this](Tensor& tensor) { tensor = own().reach(tensor); });
    own().compute().submit({.run = [op, &executor = own().executor()] { executor.run(op); }});
  }

  Tensor poisoned_on_drop(const Tensor& tensor) {
    return on_drop(tensor, [this, bytes = own().reach(tensor).bytes()] {
      own().compute().submit({.run = [bytes] { poison(bytes); }});
    });
  }

  /// A GPU plans some ops from their indices. This waits wherever that would, and checks that the
  /// host saw the values that the op gets.
  void read_on_host(const Tensor& tensor) {
    const Tensor host = uploaded_values(tensor);
    const std::span<const int32_t> values = host.values<int32_t>();
    own().compute().submit({.run = [seen = std::vector(values.begin(), values.end()),
                                    actual = own().reach(tensor).values<int32_t>()] {
      require(std::ranges::equal(seen, actual), "an op's indices are not those of the upload");
    }});
  }
};

}  // namespace

std::unique_ptr<AsyncBackend> make_backend(std::unique_ptr<Backend> executor,
                                           DeviceOptions options) {
  return std::make_unique<DeferredBackend>(
      std::make_unique<DeferredDevice>(std::move(executor), std::move(options)));
}

}  // namespace bevatron::deferred
