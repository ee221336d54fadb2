#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "backend/cpu/attention_kernels.h"
#include "backend/cpu/blocks.h"
#include "backend/cpu/typed_kernels.h"
#include "base/random.h"
#include "ops/options.h"
#include "tensor/tensor.h"

// The single-threaded leaf routines of the CPU backend, compiled once for each SIMD target. All
// but the conversions and the typed kernels see only fp32; tiling, threads and element types are
// the callers' job.

namespace bevatron::cpu {

/// out = scale * a b + bias + addend_scale * addend
struct Product {
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t depth = 0;
  Stripes a;
  Panels b;
  float* out = nullptr;
  int64_t out_stride = 0;
  Block addend;                 ///< Optional; it may be `out`.
  const float* bias = nullptr;  ///< Optional.
  float scale = 1;
  float addend_scale = 1;
  /// Each float of a and b is really two bf16 values that are neighbours along the depth, which
  /// counts such pairs. The routines that pack only move bits, so they serve pairs as they are.
  bool paired = false;
  /// If given, the result goes here instead of to `out`, rounded to bf16.
  uint16_t* narrow_out = nullptr;
  int64_t narrow_stride = 0;
};

/// The transpose of a product's right operand, where it lies: a row for each column of the result.
struct UnpackedRows {
  const std::byte* data = nullptr;
  int64_t stride = 0;     ///< In bytes, as the next is.
  int64_t lookahead = 0;  ///< What lies so far past each part is drawn into the cache meanwhile.
  bool is_bf16 = false;   ///< Or else fp32.
};

/// One stripe of a product's transpose, so that the large operand is the one that is not packed.
struct MirroredProduct {
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t depth = 0;
  Block a;
  Panels b;
  Tile out;                     ///< Its rows are padded to whole vectors.
  bool adds = false;            ///< Whether `out` holds an addend.
  const float* bias = nullptr;  ///< Optional; one for each row.
  bool paired = false;
  /// A later stripe, which is drawn into the cache meanwhile. In bytes, the stride is from row to
  /// row, and the step is what 16 of the depth take.
  const std::byte* upcoming = nullptr;
  int64_t upcoming_stride = 0;
  int64_t upcoming_step = 0;
};

/// The maximum and the denominator of a softmax.
struct SoftmaxState {
  float max;
  float sum;
};

struct ScaleRowBackward {
  const float* x;
  const float* gain;
  const float* out_grad;
  float* x_grad;
  float* gain_grad;  ///< It is added to.
};

struct AdamRow {
  float* master;
  const float* grad;
  float* mean;
  float* variance;
  float grad_scale;
  float decay_factor;     ///< 1 - lr * weight decay
  float step_size;        ///< lr / (1 - beta1^step)
  float root_correction;  ///< 1 / sqrt(1 - beta2^step)
  float mean_rate;        ///< 1 - beta1
  float variance_rate;    ///< 1 - beta2
  float epsilon;
};

struct ProductKernels {
  int64_t lanes;  ///< Floats in a vector.
  int64_t panel_width;
  void (*multiply)(const Product& product);
  /// Packs a block [depth, cols] of any type as panels: of pairs, or else of floats.
  void (*pack)(DType dtype, bool paired, const void* from, int64_t stride, Shape shape, float* to,
               int64_t panel_stride);
  /// Packs the transpose of `from` [cols, depth], cols at most one panel.
  void (*pack_transposed)(Block from, int64_t cols, int64_t depth, float* panel);
  /// Packs the transpose of `from` [depth, rows] as stripes that are [depth, kStripeRows] each.
  void (*pack_stripes)(Block from, int64_t depth, int64_t rows, float* to, int64_t stripe_stride);
  /// The bits of `multiply`, without panels. `a` is made by Stripes::of, and the depth counts
  /// elements even if they are paired.
  void (*multiply_in_place)(const Product& product, const UnpackedRows& b);
  /// The same bits again.
  void (*multiply_mirrored)(const MirroredProduct& product);
  /// out[r] = a[r] . b[r]
  void (*dot_pairs)(Block a, Block b, Shape shape, float* out);
  /// Multiplies and adds as fast as the core can, touching no memory. Returns the FLOPs done.
  double (*multiply_in_registers)(bool paired, int64_t steps);
  bool takes_pairs = false;  ///< Whether a Product may be `paired`.
};

struct ConvertKernels {
  /// These two copy a block; `stride` is that of the side of type `dtype`, which may be fp32 too.
  void (*widen)(DType dtype, const void* from, int64_t stride, Shape shape, Tile to);
  void (*narrow)(Block from, Shape shape, DType dtype, void* to, int64_t stride);
  /// Scales and narrows to 8 bits; returns max |from|, or infinity if there is a NaN.
  float (*quantize)(const float* from, float scale, DType dtype, void* to, int64_t n);
  /// Pairs each two rows of a block of 16-bit values, element by element; an odd one with zeros.
  void (*pair_rows)(const void* from, int64_t stride, Shape shape, Tile to);
};

struct RowKernels {
  /// out = residual + dropout(x + bias); bias and residual are optional.
  void (*dropout_add)(const float* x, const float* bias, const float* residual,
                      const RowDropout& dropout, float* out, int64_t n);
  /// The sum of a * b * gain; gain is optional.
  float (*dot)(const float* a, const float* b, const float* gain, int64_t n);
  /// out = x * factor * gain + addend; addend is optional.
  void (*scale)(const float* x, float factor, const float* gain, const float* addend, float* out,
                int64_t n);
  /// x_grad = factor * (gain * out_grad - x * factor * aligned)
  void (*scale_backward)(const ScaleRowBackward& row, float factor, float aligned, int64_t n);
  /// Normal values for elements `first` on of the key's stream.
  void (*normal)(RandomKey key, uint32_t first, float deviation, float* out, int64_t n);
  float (*sum_squares)(const float* x, int64_t n);
  void (*adamw)(const AdamRow& row, int64_t n);
};

struct SoftmaxKernels {
  /// The maximum of x, and the sum of exp(x - maximum).
  SoftmaxState (*stats)(const float* x, int64_t n);
  /// out = f(x), for the options' adjustment f.
  void (*adjust)(const LogitOptions& options, const float* x, float* out, int64_t n);
  /// out = factor * exp(f(x) - shift) * f'(x)
  void (*exp_slope)(const LogitOptions& options, const float* x, float shift, float factor,
                    float* out, int64_t n);
};

struct SoftmaxRow {
  const float* logits;  ///< Before the adjustment.
  LogitOptions options;
  float log_sum;  ///< Over the whole vocabulary.
};

/// One token of a Divergence.
struct DivergenceRow {
  SoftmaxRow student;
  SoftmaxRow teacher;
  float beta;
};

struct DivergenceKernels {
  /// The row's value and pull.
  std::pair<float, float> (*sums)(const DivergenceRow& row, int64_t n);
  /// out = factor * the gradient for the student's logits, given the whole vocabulary's pull.
  void (*gradient)(const DivergenceRow& row, float pull, float factor, float* out, int64_t n);
};

/// Tokens of the delta rule that are taken together, by products.
inline constexpr int64_t kDeltaChunk = 32;
using PerToken = std::array<float, kDeltaChunk>;

/// One head's gates over a chunk.
struct DeltaGates {
  PerToken beta;
  PerToken log_decay;
  PerToken decay;
  PerToken slope;  ///< Of log_decay by alpha.
};

/// Matrices [tokens, tokens] over the pairs of a chunk, with rows of kDeltaChunk floats. Those in
/// two halves have a row for each query, and then a row for each key.
struct DeltaPairs {
  int64_t tokens;
  const float* scores;  ///< Two halves: the dot products with each key.
  float* decays;        ///< What is left at token i of what token j <= i wrote; zero for j > i.
  float* weights;       ///< Two halves: scores * decays, and for keys also times beta.
};

struct DeltaKernels {
  /// out[t] = silu(the sum over w < width of taps[w] * x[t + w])
  void (*convolve)(Block x, Block taps, int64_t width, Shape shape, Tile out);
  /// For `shape.rows` tokens and the width - 1 after them, of which `later` exist. `grads` has the
  /// outputs' gradients, which it overwrites. It adds to `tap_grads`.
  void (*convolve_backward)(Block x, Block taps, int64_t width, Shape shape, int64_t later,
                            Tile grads, Tile x_grad, Tile tap_grads);
  /// Both sides are padded to whole vectors, in rows and in columns.
  void (*transpose)(Block from, Shape shape, Tile to);
  /// out[r] = a_factors[r] * a[r] + b_factors[r] * b[r]. b is optional, and so are the factors.
  void (*mix_rows)(Shape shape, const float* a_factors, Block a, const float* b_factors, Block b,
                   Tile out);
  /// From beta's logits, and alpha with its bias in `log_decay`.
  void (*gates)(float rate, DeltaGates& gates);
  /// Fills in the decays and the weights.
  void (*weigh_pairs)(const DeltaGates& gates, const DeltaPairs& pairs);
  /// From the gradients of the queries' weights and minus those of the keys', in two halves. It
  /// adds to the scores' gradients, and writes those of the tokens' log decays.
  void (*weigh_pairs_backward)(const DeltaGates& gates, const DeltaPairs& pairs,
                               const float* weight_grads, float* score_grads,
                               float* log_decay_grads);
  /// Solves (I + L) y = x in place, or that with L's transpose. L is what lies below the diagonal
  /// of `weights`, whose rows are kDeltaChunk floats apart.
  void (*solve)(const float* weights, bool transposed, Shape shape, Tile x);
};

struct Kernels {
  std::string_view target;
  bool is_emulated = false;  ///< It stands in for instructions that the CPU lacks, in checks.
  ProductKernels product;
  ConvertKernels convert;
  RowKernels row;
  KernelsByType typed;
  SoftmaxKernels softmax;
  AttentionKernels attention;
  DivergenceKernels divergence;
  DeltaKernels delta;
};

/// The kernels of every target that this machine can run, best first.
std::vector<Kernels> supported_kernels();

}  // namespace bevatron::cpu
