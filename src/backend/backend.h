#pragma once

#include <string>

#include "backend/ops.h"

namespace bevatron {

class AsyncBackend;

struct MemoryUse {
  int64_t in_use = 0;
  int64_t peak = 0;
  int64_t reserved = 0;  ///< Taken from the system so far.
};

/// What a device achieves on work that nothing else holds back.
struct DeviceLimits {
  double flops_per_second = 0;
  double bytes_per_second = 0;
};

/// A device and the fused ops that models are made of. The caller owns every output, an op never
/// communicates, and its result depends only on its operands, not on the number of threads.
/// One thread at a time may use a backend, and its tensors must not outlive it.
class Backend {
 public:
  virtual ~Backend() = default;

  /// For people: "cpu (2 threads, AVX2)".
  virtual std::string description() const = 0;
  /// Takes a fraction of a second.
  virtual DeviceLimits measure_limits() = 0;

  /// Null where an op has run by the time it returns; otherwise the way to streams and events.
  virtual AsyncBackend* async() { return nullptr; }

  // Memory

  virtual Tensor empty(DType dtype, Shape shape) = 0;
  virtual MemoryUse memory_use() const = 0;
  /// How many more bytes the device could hand out.
  virtual int64_t memory_available() const = 0;
  /// A copy of host memory on the device. `host` is not needed afterwards.
  virtual Tensor upload(const Tensor& host) = 0;
  /// As to_host(), but with no wait for (part of) an int32 upload that no op has written to.
  virtual Tensor uploaded_values(const Tensor& tensor) { return to_host(tensor); }
  /// The values in host memory, once all earlier ops are done. It may be `tensor` itself. The
  /// device falls idle meanwhile, so this has no place in a training step.
  virtual Tensor to_host(const Tensor& tensor) = 0;
  /// Host memory for new values of `tensor`, which take effect with from_host(). It may be `tensor`
  /// itself, so that a CPU reads files straight into place.
  virtual Tensor staging_for(const Tensor& tensor) = 0;
  virtual void from_host(const Tensor& staging, const Tensor& tensor) = 0;

  Tensor empty_like(const Tensor& tensor) { return empty(tensor.dtype(), tensor.shape()); }
  Tensor zeros(DType dtype, Shape shape) {
    Tensor tensor = empty(dtype, shape);
    fill(tensor, 0);
    return tensor;
  }

  // Elements

  /// Any element type for the value 0.
  virtual void fill(const Tensor& out, float value) = 0;
  /// Normal values that depend only on the key and on their place, (first_row + r, first_col + c).
  virtual void fill_normal(const Tensor& out, RandomKey key, double deviation, int64_t first_row,
                           int64_t first_col) = 0;
  virtual void copy(const Tensor& from, const Tensor& to) = 0;
  virtual void dropout_add(const DropoutAdd& op) = 0;
  virtual void activation(Activation kind, const Tensor& x, const Tensor& out) = 0;
  virtual void activation_backward(Activation kind, const Tensor& x, const Tensor& out_grad,
                                   const Tensor& x_grad) = 0;

  // Products and rows

  virtual void matmul(const Matmul& op) = 0;
  virtual void sum_rows(const Tensor& x, const GradientSink& out) = 0;
  /// `bias` is optional.
  virtual void norm(const NormOptions& options, const Tensor& x, const Tensor& gain,
                    const Tensor& bias, const Tensor& out) = 0;
  virtual void norm_backward(const NormBackward& op) = 0;
  /// out[r] = the sum over c of a[r, c] b[r, c] gain[c]. `gain` is optional; `out` is fp32 [rows]
  /// and may be strided.
  virtual void dot_rows(const Tensor& a, const Tensor& b, const Tensor& gain,
                        const Tensor& out) = 0;
  virtual void scale_channels(const ChannelScale& op) = 0;
  virtual void scale_channels_backward(const ChannelScaleBackward& op) = 0;
  virtual void rotate(const Rotation& op) = 0;
  virtual void attention(const Attention& op) = 0;
  /// `op` holds the forward pass's results.
  virtual void attention_backward(const Attention& op, const AttentionGrads& grads) = 0;
  virtual void gather_rows(const RowLookup& lookup, const Tensor& out) = 0;
  /// Adds each of `rows` to its row of the table, in the order of the tokens.
  virtual void scatter_add_rows(const Tensor& rows, const RowLookup& lookup) = 0;

  // Loss and optimizer

  /// `stats` is fp32 [tokens, stat_count]. The label's logit is 0 where another shard has it.
  virtual void softmax_stats(const LogitShard& shard, const Tensor& stats) = 0;
  virtual void cross_entropy(const CrossEntropy& op) = 0;
  /// These two add to the fp64 [1] `total`; x is contiguous fp32.
  virtual void sum_squares(const Tensor& x, const Tensor& total) = 0;
  virtual void count_zeros(const Tensor& x, const Tensor& total) = 0;
  virtual void adamw(const AdamStep& op) = 0;

  // 8-bit floats

  /// out = x * scale, saturating. If `amax` is given it becomes max(amax, |x|), with NaN counted as
  /// infinity. Both are fp32 [1].
  virtual void quantize(const Tensor& x, const Tensor& scale, const Tensor& out,
                        const Tensor& amax) = 0;
  virtual void update_scales(const ScaleUpdate& op) = 0;
};

}  // namespace bevatron
