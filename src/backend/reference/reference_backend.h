#pragma once

#include "backend/host_backend.h"

namespace bevatron {

/// Every op written as its definition, one element at a time in double precision. Far too slow to
/// train with: it is what the other backends are checked against.
class ReferenceBackend final : public HostBackend {
 public:
  std::string description() const override { return "reference"; }
  DeviceLimits measure_limits() override { return {}; }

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
};

}  // namespace bevatron
