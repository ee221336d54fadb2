#include "backend/profile/profiled_backend.h"

#include <initializer_list>

#include "backend/async_backend.h"
#include "backend/profile/attention_cost.h"

namespace bevatron {
namespace {

using Operands = std::initializer_list<Tensor>;

std::string sizes_of(const Tensor& tensor) {
  return fmt::format("{} x {}", tensor.rows(), tensor.cols());
}

std::string_view role_of(const Matmul& op) {
  if (op.transpose_a) return "matmul, weight gradient";
  return op.transpose_b ? "matmul, forward" : "matmul, input gradient";
}

class ProfiledBackend final : public Backend {
 public:
  ProfiledBackend(Backend& inner, Profile& profile) : inner_(inner), profile_(profile) {}

  std::string description() const override { return inner_.description(); }
  DeviceLimits measure_limits() override { return inner_.measure_limits(); }
  Tensor empty(DType dtype, Shape shape) override { return inner_.empty(dtype, shape); }
  MemoryUse memory_use() const override { return inner_.memory_use(); }
  int64_t memory_available() const override { return inner_.memory_available(); }
  Tensor upload(const Tensor& host) override { return inner_.upload(host); }
  AsyncBackend* async() override { return inner_.async(); }
  Tensor uploaded_values(const Tensor& tensor) override { return inner_.uploaded_values(tensor); }
  Tensor to_host(const Tensor& tensor) override { return inner_.to_host(tensor); }
  Tensor staging_for(const Tensor& tensor) override { return inner_.staging_for(tensor); }
  void from_host(const Tensor& staging, const Tensor& tensor) override {
    inner_.from_host(staging, tensor);
  }

  void fill(const Tensor& out, float value) override {
    time("fill", {out}, [&] { inner_.fill(out, value); });
  }
  void fill_normal(const Tensor& out, RandomKey key, double deviation, int64_t first_row,
                   int64_t first_col) override {
    time("fill", {out}, [&] { inner_.fill_normal(out, key, deviation, first_row, first_col); });
  }
  void copy(const Tensor& from, const Tensor& to) override {
    time("copy", {from, to}, [&] { inner_.copy(from, to); });
  }
  void dropout_add(const DropoutAdd& op) override {
    time("dropout, add", {op.x, op.residual, op.out}, [&] { inner_.dropout_add(op); });
  }
  void activation(Activation kind, const Tensor& x, const Tensor& out) override {
    time("activation", {x, out}, [&] { inner_.activation(kind, x, out); });
  }
  void activation_backward(Activation kind, const Tensor& x, const Tensor& out_grad,
                           const Tensor& x_grad) override {
    time("activation, backward", {x, out_grad, x_grad},
         [&] { inner_.activation_backward(kind, x, out_grad, x_grad); });
  }
  void matmul(const Matmul& op) override {
    time(role_of(op), fmt::format("{} x {}", sizes_of(op.out), op.depth()),
         2 * static_cast<double>(op.out.count() * op.depth()), {op.a, op.b, op.addend, op.out},
         [&] { inner_.matmul(op); });
  }
  void sum_rows(const Tensor& x, const GradientSink& out) override {
    time("bias gradient", {x}, [&] { inner_.sum_rows(x, out); });
  }
  void norm(const NormOptions& options, const Tensor& x, const Tensor& gain, const Tensor& bias,
            const Tensor& out) override {
    time("norm", {x, out}, [&] { inner_.norm(options, x, gain, bias, out); });
  }
  void norm_backward(const NormBackward& op) override {
    time("norm, backward", {op.x, op.out_grad, op.addend, op.x_grad},
         [&] { inner_.norm_backward(op); });
  }
  void dot_rows(const Tensor& a, const Tensor& b, const Tensor& gain, const Tensor& out) override {
    time("dot of rows", {a, b}, [&] { inner_.dot_rows(a, b, gain, out); });
  }
  void scale_channels(const ChannelScale& op) override {
    time("channel scale", {op.x, op.addend, op.out}, [&] { inner_.scale_channels(op); });
  }
  void scale_channels_backward(const ChannelScaleBackward& op) override {
    time("channel scale, backward", {op.x, op.out_grad, op.x_grad},
         [&] { inner_.scale_channels_backward(op); });
  }
  void rotate(const Rotation& op) override {
    time("rotary", {op.x, op.x}, [&] { inner_.rotate(op); });
  }
  void attention(const Attention& op) override {
    time("attention", sizes_of(op.query), 2 * attention_product_flops(inner_, op),
         {op.query, op.key, op.value, op.out}, [&] { inner_.attention(op); });
  }
  // Computing the scores again is the op's own choice, so that fifth product is not counted.
  void attention_backward(const Attention& op, const AttentionGrads& grads) override {
    time("attention, backward", sizes_of(op.query), 4 * attention_product_flops(inner_, op),
         {op.query, op.key, op.value, op.out, grads.out, grads.query, grads.key, grads.value},
         [&] { inner_.attention_backward(op, grads); });
  }
  void gather_rows(const RowLookup& lookup, const Tensor& out) override {
    time("embedding", {out, out}, [&] { inner_.gather_rows(lookup, out); });
  }
  void scatter_add_rows(const Tensor& rows, const RowLookup& lookup) override {
    time("embedding, backward", {rows, rows, rows}, [&] { inner_.scatter_add_rows(rows, lookup); });
  }
  void softmax_stats(const LogitShard& shard, const Tensor& stats) override {
    time("loss, statistics", {shard.logits}, [&] { inner_.softmax_stats(shard, stats); });
  }
  void cross_entropy(const CrossEntropy& op) override {
    const Tensor touched = op.gradient ? op.shard.logits : op.stats;
    time("loss, gradient", {touched, touched}, [&] { inner_.cross_entropy(op); });
  }
  void sum_squares(const Tensor& x, const Tensor& total) override {
    time("sum of squares", {x}, [&] { inner_.sum_squares(x, total); });
  }
  void count_zeros(const Tensor& x, const Tensor& total) override {
    time("count of zeros", {x}, [&] { inner_.count_zeros(x, total); });
  }
  void adamw(const AdamStep& op) override {
    time("adamw",
         {op.grad, op.master, op.master, op.mean, op.mean, op.variance, op.variance, op.narrow},
         [&] { inner_.adamw(op); });
  }
  void quantize(const Tensor& x, const Tensor& scale, const Tensor& out,
                const Tensor& amax) override {
    time("fp8 cast", {x, out}, [&] { inner_.quantize(x, scale, out, amax); });
  }
  void update_scales(const ScaleUpdate& op) override {
    time("fp8 scales", {op.history}, [&] { inner_.update_scales(op); });
  }

 private:
  template <class Call>
  void time(std::string_view op, std::string sizes, double flops, Operands operands,
            const Call& call) {
    OpCost cost{flops};
    for (const Tensor& operand : operands) cost.bytes += static_cast<double>(operand.byte_count());
    const AsyncBackend* device = inner_.async();
    if (device != nullptr) device->synchronize();
    const auto start = Profile::Clock::now();
    call();
    if (device != nullptr) device->synchronize();
    const auto end = Profile::Clock::now();
    profile_.add(op, std::move(sizes), cost, start, end);
  }

  template <class Call>
  void time(std::string_view op, Operands operands, const Call& call) {
    time(op, sizes_of(*operands.begin()), 0, operands, call);
  }

  Backend& inner_;
  Profile& profile_;
};

}  // namespace

std::unique_ptr<Backend> make_profiled_backend(Backend& inner, Profile& profile) {
  return std::make_unique<ProfiledBackend>(inner, profile);
}

}  // namespace bevatron
