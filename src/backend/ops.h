#pragma once

#include <cstdint>

#include "backend/op_options.h"
#include "base/random.h"
#include "tensor/tensor.h"

// The operands of the Backend's larger ops. Unless a field says otherwise, a tensor may be fp32,
// bf16 or fp16 and strided, arithmetic is in fp32, and a result is rounded once.

namespace bevatron {

/// out = a b / (a_scale b_scale) + bias + addend, with a as [m, k] and b as [k, n] once transposed.
struct Matmul {
  Tensor a;
  Tensor b;
  Tensor out;
  bool transpose_a = false;
  bool transpose_b = false;
  Tensor bias;     ///< Optional [n].
  Tensor addend;   ///< Optional [m, n] of out's type; it may be `out` itself.
  Tensor a_scale;  ///< fp32 [1], with 8-bit operands only.
  Tensor b_scale;

  int64_t depth() const { return transpose_a ? a.rows() : a.cols(); }
};

/// Where an op leaves the gradient of a parameter.
struct GradientSink {
  Tensor sum;               ///< fp32; absent if the gradient is not wanted.
  bool accumulate = false;  ///< Add to `sum` rather than overwrite it.
};

/// Element (token, i) is kept if random_bits(key.with(token_keys[token]), i) >= threshold(), and
/// then multiplied by keep_scale().
struct Dropout {
  double rate = 0;
  RandomKey key;
  Tensor token_keys;  ///< int64 [tokens]

  explicit operator bool() const { return rate > 0; }
  uint32_t threshold() const { return static_cast<uint32_t>(rate * 0x1p32); }
  float keep_scale() const { return static_cast<float>(1 / (1 - rate)); }
};

/// out = residual + dropout(x + bias). Every operand but x and out is optional; out may be x.
struct DropoutAdd {
  Tensor x;
  Tensor bias;
  Tensor residual;
  Dropout dropout;
  Tensor out;
};

struct NormBackward {
  NormOptions options;
  Tensor x;
  Tensor gain;
  Tensor out_grad;
  Tensor addend;  ///< Optional: the gradient that x already has from the residual path.
  Tensor x_grad;
  GradientSink gain_grad;
  GradientSink bias_grad;
};

/// The factor 1 / sqrt(squares / width + epsilon) of each row: an RMS norm over `width` channels,
/// of which an op may see only some. Without `squares` the factor is 1.
struct RowNorm {
  Tensor squares;  ///< fp32 [rows], which may be strided.
  int64_t width = 1;
  double epsilon = 0;
};

/// out = x * (the row's factor) * gain + addend
struct ChannelScale {
  Tensor x;
  Tensor gain;  ///< [cols]
  RowNorm norm;
  Tensor addend;  ///< Optional.
  Tensor out;     ///< It may be `x` itself.
};

/// With f the row's factor: x_grad = f (gain out_grad - x f^2 dots / width), and gain_grad is the
/// sum over the rows of out_grad x f.
struct ChannelScaleBackward {
  Tensor x;
  Tensor gain;
  RowNorm norm;
  Tensor out_grad;
  /// Like norm.squares, and absent with them: the sum over all channels of x out_grad gain.
  Tensor dots;
  Tensor x_grad;  ///< It may be `out_grad` itself.
  GradientSink gain_grad;
};

/// Turns the leading channels of each head of x in place.
struct Rotation {
  Tensor x;          ///< [tokens, heads * head_size]
  Tensor positions;  ///< int32 [tokens]
  Tensor table;      ///< fp32 [positions, 2 * pairs]: the cosines, then the sines.
  int64_t head_size = 0;
  bool interleaved = false;
  bool inverse = false;  ///< Turn back, which is also the backward pass.
};

/// softmax(q k^T / sqrt(head_size)) v within each segment; the scores are never stored.
struct Attention {
  Tensor query;  ///< [queries, heads * head_size]
  Tensor key;    ///< [keys, groups * head_size]
  Tensor value;
  /// int32 [segments + 1]. A segment has at least one key, and if causal no fewer than queries.
  Tensor query_offsets;
  Tensor key_offsets;
  int64_t head_size = 0;
  /// A segment's last query sees all of its keys, and each query before it one fewer.
  bool causal = true;
  /// The stream of a query and head is key.with(token_key).with(first_head + head), indexed by the
  /// key's place in its segment.
  Dropout dropout;
  int64_t first_head = 0;
  Tensor out;
  Tensor log_sum;  ///< fp32 [heads, queries]: the softmax's log denominator, for the backward pass.

  int64_t heads() const { return query.cols() / head_size; }
  int64_t groups() const { return key.cols() / head_size; }
};

struct AttentionGrads {
  Tensor out;  ///< Given; the others are written.
  Tensor query;
  Tensor key;
  Tensor value;
};

/// A table's rows stand for the ids from first_id on. Other ids belong to other ranks: they read
/// as zeros and their gradient is dropped.
struct RowLookup {
  Tensor table;
  Tensor ids;  ///< int32 [tokens]
  int64_t first_id = 0;
};

/// The columns of a row of softmax statistics.
enum SoftmaxStat : int { stat_max, stat_exp_sum, stat_label_logit, stat_count };

/// One rank's share of the logits: column c stands for the id first_id + c.
struct LogitShard {
  Tensor logits;  ///< [tokens, ids]; a shard may have no ids.
  Tensor labels;  ///< int32 [tokens]
  int64_t first_id = 0;
};

/// Adds the sum of mask * loss to `total`. With `gradient`, also replaces the logits by the
/// gradient of gradient_scale times that sum.
struct CrossEntropy {
  LogitShard shard;
  Tensor stats;  ///< fp32 [shards * tokens, stat_count]: softmax_stats of every shard in turn.
  Tensor mask;   ///< fp32 [tokens]
  Tensor total;  ///< fp64 [1]
  bool gradient = false;
  float gradient_scale = 1;
};

/// The elements of an AdamStep's guard, each a sum over the whole model and batch.
enum GuardSum : int { guard_squares, guard_loss, guard_count };

/// One AdamW step over contiguous fp32 vectors.
struct AdamStep {
  Tensor master;
  Tensor grad;
  Tensor mean;
  Tensor variance;
  Tensor narrow;  ///< Optional 16-bit copy of the new weights.
  double grad_scale = 1;
  double lr = 0;
  double weight_decay = 0;
  double beta1 = 0;
  double beta2 = 0;
  double epsilon = 0;
  int64_t step = 1;  ///< From 1, for the bias correction.
  /// Optional fp64 [guard_count], so that the step can be queued before the host knows the gradient
  /// norm. The gradient is then clipped to `clip_norm` (unless that is 0), and where the norm or
  /// the loss is not finite nothing is written. See step_guard.h.
  Tensor guard;
  double clip_norm = 0;
};

/// Delayed scaling for a list of 8-bit casts; all tensors are fp32 with a row per cast. A cast
/// whose `amax` is not negative pushes it onto the front of its history and gets the scale
/// limit / (the newest or the largest entry), unless that entry is zero or not finite.
struct ScaleUpdate {
  Tensor amax;
  Tensor history;
  Tensor scales;
  float limit = 0;
  bool use_largest = false;
};

}  // namespace bevatron
