#include "backend/deferred/deferred_backend.h"

#include <algorithm>

#include "backend/deferred/operands.h"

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
  DeviceLimits measure_limits() override {
    synchronize();
    return own().executor().measure_limits();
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

  void fill(const Tensor& out, float value) override { defer(&Backend::fill, out, value); }
  void fill_normal(const Tensor& out, RandomKey key, double deviation, int64_t first_row,
                   int64_t first_col) override {
    defer(&Backend::fill_normal, out, key, deviation, first_row, first_col);
  }
  void copy(const Tensor& from, const Tensor& to) override { defer(&Backend::copy, from, to); }
  void dropout_add(const DropoutAdd& op) override { defer(&Backend::dropout_add, op); }
  void activation(Activation kind, const Tensor& x, const Tensor& out) override {
    defer(&Backend::activation, kind, x, out);
  }
  void activation_backward(Activation kind, const Tensor& x, const Tensor& out_grad,
                           const Tensor& x_grad) override {
    defer(&Backend::activation_backward, kind, x, out_grad, x_grad);
  }
  void matmul(const Matmul& op) override { defer(&Backend::matmul, op); }
  void sum_rows(const Tensor& x, const GradientSink& out) override {
    defer(&Backend::sum_rows, x, out);
  }
  void norm(const NormOptions& options, const Tensor& x, const Tensor& gain, const Tensor& bias,
            const Tensor& out) override {
    defer(&Backend::norm, options, x, gain, bias, out);
  }
  void norm_backward(const NormBackward& op) override { defer(&Backend::norm_backward, op); }
  void dot_rows(const Tensor& a, const Tensor& b, const Tensor& gain, const Tensor& out) override {
    defer(&Backend::dot_rows, a, b, gain, out);
  }
  void scale_channels(const ChannelScale& op) override { defer(&Backend::scale_channels, op); }
  void scale_channels_backward(const ChannelScaleBackward& op) override {
    defer(&Backend::scale_channels_backward, op);
  }
  void rotate(const Rotation& op) override { defer(&Backend::rotate, op); }
  void attention(const Attention& op) override {
    read_on_host({op.query_offsets, op.key_offsets});
    defer(&Backend::attention, op);
  }
  void attention_backward(const Attention& op, const AttentionGrads& grads) override {
    read_on_host({op.query_offsets, op.key_offsets});
    defer(&Backend::attention_backward, op, grads);
  }
  void gather_rows(const RowLookup& lookup, const Tensor& out) override {
    defer(&Backend::gather_rows, lookup, out);
  }
  void scatter_add_rows(const Tensor& rows, const RowLookup& lookup) override {
    read_on_host({lookup.ids});
    defer(&Backend::scatter_add_rows, rows, lookup);
  }
  void softmax_stats(const LogitShard& shard, const Tensor& stats) override {
    defer(&Backend::softmax_stats, shard, stats);
  }
  void cross_entropy(const CrossEntropy& op) override { defer(&Backend::cross_entropy, op); }
  void sum_squares(const Tensor& x, const Tensor& total) override {
    defer(&Backend::sum_squares, x, total);
  }
  void count_zeros(const Tensor& x, const Tensor& total) override {
    defer(&Backend::count_zeros, x, total);
  }
  void adamw(const AdamStep& op) override { defer(&Backend::adamw, op); }
  void quantize(const Tensor& x, const Tensor& scale, const Tensor& out,
                const Tensor& amax) override {
    defer(&Backend::quantize, x, scale, out, amax);
  }
  void update_scales(const ScaleUpdate& op) override { defer(&Backend::update_scales, op); }

 private:
  DeferredDevice& own() const { return dynamic_cast<DeferredDevice&>(device()); }

  template <class Op, class... Arguments>
  void defer(Op op, Arguments... arguments) {
    Operands{own()}.all(arguments...);
    own().compute().submit({.run = [op, &executor = own().executor(), arguments...] {
      (executor.*op)(arguments...);
    }});
  }

  Tensor poisoned_on_drop(const Tensor& tensor) {
    return on_drop(tensor, [this, bytes = own().reach(tensor).bytes()] {
      own().compute().submit({.run = [bytes] { poison(bytes); }});
    });
  }

  /// A GPU plans some ops from their indices. This waits wherever that would, and checks that the
  /// host saw the values that the op gets.
  void read_on_host(std::initializer_list<Tensor> indices) {
    for (const Tensor& tensor : indices) {
      const Tensor host = uploaded_values(tensor);
      const std::span<const int32_t> values = host.values<int32_t>();
      own().compute().submit({.run = [seen = std::vector(values.begin(), values.end()),
                                      actual = own().reach(tensor).values<int32_t>()] {
        require(std::ranges::equal(seen, actual), "an op's indices are not those of the upload");
      }});
    }
  }
};

}  // namespace

std::unique_ptr<AsyncBackend> make_backend(std::unique_ptr<Backend> executor,
                                           DeviceOptions options) {
  return std::make_unique<DeferredBackend>(
      std::make_unique<DeferredDevice>(std::move(executor), std::move(options)));
}

}  // namespace bevatron::deferred
