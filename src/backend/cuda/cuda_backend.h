#pragma once

#include "backend/async_backend.h"
#include "backend/cuda/attention/router.h"

namespace bevatron::cuda {

/// The GPU backend. Its ops only queue work; they are defined in the files beside this one.
class CudaBackend : public AsyncBackend {
 public:
  /// Without `attention`, all attention is composed.
  CudaBackend(std::unique_ptr<Gpu> gpu, const BlasLibrary& blas,
              std::unique_ptr<AttentionLibrary> attention, const CudaOptions& options,
              const Log& log);
  ~CudaBackend() override;

  std::string description() const override;
  DeviceLimits measure_limits() override;
  int64_t memory_available() const override;

  void fill(const Tensor& out, float value) override;
  void fill_normal(const Tensor& out, RandomKey key, double deviation, int64_t first_row,
                   int64_t first_col) override;
  void copy(const Tensor& from, const Tensor& to) override;
  void dropout_add(const DropoutAdd& op) override;
  void activation(Activation kind, const Tensor& x, const Tensor& out) override;
  void activation_backward(Activation kind, const Tensor& x, const Tensor& out_grad,
                           const Tensor& x_grad) override;

  void matmul(const Matmul& op) override { products_.multiply(op); }
  void sum_rows(const Tensor& x, const GradientSink& out) override;
  void norm(const NormOptions& options, const Tensor& x, const Tensor& gain, const Tensor& bias,
            const Tensor& out) override;
  void norm_backward(const NormBackward& op) override;
  void dot_rows(const Tensor& a, const Tensor& b, const Tensor& gain, const Tensor& out) override;
  void scale_channels(const ChannelScale& op) override;
  void scale_channels_backward(const ChannelScaleBackward& op) override;
  void rotate(const Rotation& op) override;
  void attention(const Attention& op) override { attention_.forward(op); }
  void attention_backward(const Attention& op, const AttentionGrads& grads) override {
    attention_.backward(op, grads);
  }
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
  void launch(const Kernel& kernel) { site_.gpu.launch(kernel); }

  /// Room for each strip's share of a sum over the rows of x; absent if the sum is not wanted.
  Tensor strips_for(const Tensor& x, const GradientSink& sink);
  void sum_strips(const Tensor& strips, const GradientSink& sink);
  void measure(const Tensor& x, bool count_zeros, const Tensor& total);

  Site site_;
  Products products_;
  AttentionRouter attention_;
};

}  // namespace bevatron::cuda
