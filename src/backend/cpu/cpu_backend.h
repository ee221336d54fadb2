#pragma once

#include <optional>

#include "backend/cpu/bf16_units.h"
#include "backend/cpu/team.h"
#include "backend/host_backend.h"

namespace bevatron::cpu {

/// The tuned CPU backend. Its ops are defined in the files beside this one.
class CpuBackend final : public HostBackend {
 public:
  explicit CpuBackend(int threads, const Kernels& kernels = supported_kernels().front())
      : team_(kernels, threads) {}

  /// Sends bf16 products to oneDNN from now on. Throws if that is not installed.
  void use_bf16_units() { bf16_units_.emplace(); }

  std::string description() const override;
  DeviceLimits measure_limits() override;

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
  /// Rows per partial sum. It depends only on the shape, which fixes the order of summation.
  static int64_t rows_per_partial(Shape shape);
  /// Adds up fp32 `partials`, which hold a row for each task of an earlier pass, in order.
  void sum_partials(const Tensor& partials, const GradientSink& out);

  /// Adds body(worker, first, end) over ranges of `count` items to `total`, in order.
  template <class Body>
  void sum_ranges(int64_t count, int64_t step, const Tensor& total, const Body& body) {
    const Tensor partials = empty(DType::f64, {ceil_div(count, step)});
    const auto sums = partials.values<double>();
    team_.for_ranges(count, step, [&](Worker& worker, int64_t first, int64_t end) {
      sums[first / step] = body(worker, first, end);
    });
    for (const double sum : sums) *total.data<double>() += sum;
  }

  Team team_;
  std::optional<Bf16Units> bf16_units_;
};

/// Adds the bias and the addend to the contiguous `sums` of the block at (row, col), and stores it.
void finish_product(Worker& worker, const Matmul& op, float* sums, int64_t row, int64_t col,
                    Shape block);

/// The dropout of one token's row.
inline RowDropout dropout_of(const Dropout& dropout, int64_t token) {
  if (!dropout) return {};
  return {dropout.key.with(*dropout.token_keys.data<int64_t>(token)), 0, dropout.threshold(),
          dropout.keep_scale()};
}

}  // namespace bevatron::cpu
