#pragma once

#include <limits>

#include "backend/arena.h"
#include "backend/backend.h"

namespace bevatron {

/// What a device sustains, per second.
struct DeviceRates {
  double fp32_flops = 1;
  double half_flops = 1;  ///< With bf16 or fp16 operands.
  double fp8_flops = 1;
  double attention_share = 1;  ///< Of the rate of a matrix product.
  double bytes = 1;
  double op_seconds = 0;  ///< Added to every op.
};

/// All the ops that a MetaBackend has been given.
struct MetaWork {
  double flops = 0;    ///< Of matrix products and attention.
  double seconds = 0;  ///< Each op takes as long as its FLOPs or its bytes, whichever is longer.
};

/// A backend that computes nothing, and counts the memory and work that a real one would need.
///
/// The host steers by indices and sums, so tensors of int32, int64 and fp64 do have memory: it
/// holds what was uploaded or received, or else zeros. No other tensor's address may be read or
/// written.
class MetaBackend final : public Backend {
 public:
  static constexpr bool has_memory(DType dtype) {
    return dtype == DType::i32 || dtype == DType::i64 || dtype == DType::f64;
  }

  explicit MetaBackend(const DeviceRates& rates = {});

  const MetaWork& work() const { return work_; }

  std::string description() const override { return "meta"; }
  DeviceLimits measure_limits() override { return {rates_.fp32_flops, rates_.bytes}; }

  Tensor empty(DType dtype, Shape shape) override;
  MemoryUse memory_use() const override { return arena_.use(); }
  int64_t memory_available() const override { return std::numeric_limits<int64_t>::max(); }
  Tensor upload(const Tensor& host) override;
  Tensor to_host(const Tensor& tensor) override;
  Tensor staging_for(const Tensor& tensor) override { return to_host(tensor); }
  void from_host(const Tensor&, const Tensor&) override {}

  void fill(const Tensor& out, float value) override;
  void fill_normal(const Tensor& out, RandomKey key, double deviation, int64_t first_row,
                   int64_t first_col) override;
  void copy(const Tensor& from, const Tensor& to) override;
  void dropout_add(const DropoutAdd& op) override;
  void activation(Activation kind, const Tensor& x, const Tensor& out) override;
  void activation_backward(Activation kind, const Tensor& x, const Tensor& out_grad,
                           const Tensor& x_grad) override;

  void matmul(const Matmul& op) override;
  void sum_rows(const Tensor& x, const GradientSink& out) override;
  void norm(const NormOptions& options, const Tensor& x, const Tensor& gain, const Tensor& bias,
            const Tensor& out) override;
  void norm_backward(const NormBackward& op) override;
  void dot_rows(const Tensor& a, const Tensor& b, const Tensor& gain, const Tensor& out) override;
  void scale_channels(const ChannelScale& op) override;
  void scale_channels_backward(const ChannelScaleBackward& op) override;
  void rotate(const Rotation& op) override;
  void attention(const Attention& op) override;
  void attention_backward(const Attention& op, const AttentionGrads& grads) override;
  void gather_rows(const RowLookup& lookup, const Tensor& out) override;
  void scatter_add_rows(const Tensor& rows, const RowLookup& lookup) override;

  void softmax_stats(const LogitShard& shard, const Tensor& stats) override;
  void cross_entropy(const CrossEntropy& op) override;
  void sum_squares(const Tensor& x, const Tensor& total) override;
  void count_zeros(const Tensor& x, const Tensor& total) override;
  void adamw(const AdamStep& op) override;

  void quantize(const Tensor& x, const Tensor& scale, const Tensor& out,
                const Tensor& amax) override;
  void update_scales(const ScaleUpdate& op) override;

 private:
  double product_rate(DType operands) const;
  /// An op that reads or writes each of `operands` once.
  template <class... Tensors>
  void add_product(double flops, double rate, const Tensors&... operands);
  template <class... Tensors>
  void add_pass(const Tensors&... operands);

  DeviceRates rates_;
  Arena arena_;
  MetaWork work_;
};

}  // namespace bevatron
