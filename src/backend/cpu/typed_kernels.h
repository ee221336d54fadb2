#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/cpu/blocks.h"
#include "ops/options.h"
#include "tensor/tensor.h"

// The kernels that memory bounds. They exist for each element type, and load and store it directly.
//
// Floats that they keep for each column, such as sums, are in an order that suits the type. Those
// arrays are padded to a multiple of kColumnGroup, and order() puts them right.

namespace bevatron::cpu {

/// Two of the widest vectors.
inline constexpr int64_t kColumnGroup = 32;

/// Rows of a kernel's element type.
struct TypedRows {
  std::byte* data = nullptr;  ///< Null for an absent operand, whose stride is 0.
  int64_t stride = 0;         ///< In bytes. It is 0 for a vector that serves every row.

  template <class Code>
  Code* row(int64_t index) const {
    return reinterpret_cast<Code*>(data + index * stride);
  }
};

// The operands of the ops of the same names. Sums over the rows are optional, and are added to.

struct DropoutAddRows {
  Shape shape;
  TypedRows x, bias, residual, out;
  RowDropout dropout;         ///< Each row narrows its key
  const int64_t* token_keys;  ///< by one of these, unless the threshold is 0.
  float* out_sums;
};

struct ActivationRows {
  Activation kind;  ///< Not a gated one.
  GateLimits limits;
  Shape shape;
  TypedRows x, factor, out;
  const float* row_scales;
  // For the backward pass:
  TypedRows out_grad, x_grad, factor_grad;
  float* row_scales_grad;
  float* x_grad_sums;
  float* factor_grad_sums;
};

struct NormRows {
  NormOptions options;
  Shape shape;
  int64_t run;  ///< Columns that are normed together.
  TypedRows x, gain, bias, out;
  // For the backward pass:
  TypedRows out_grad, addend, x_grad;
  float* gain_sums;
  float* bias_sums;
  float* addend_sums;
};

/// One row of a Rotation.
struct RotationRow {
  void* x;
  int64_t stride;  ///< Bytes to the next row. Later ones are drawn into the cache.
  int64_t heads;
  int64_t head_size;
  int64_t pairs;
  const float* cos;
  const float* sin;
  float sign;
};

struct TypedKernels {
  void (*order)(float* by_column, int64_t n);
  void (*sum_rows)(TypedRows x, Shape shape, float* sums);
  void (*dropout_add)(const DropoutAddRows& rows);
  void (*activate)(const ActivationRows& rows);
  void (*activate_backward)(const ActivationRows& rows);
  void (*norm)(const NormRows& rows);
  void (*norm_backward)(const NormRows& rows);
  /// Turns the pairs (x[j], x[j + pairs]) of each head.
  void (*rotate_halves)(const RotationRow& row);
  /// x[j] = x[j] cos[j] + x[j ^ 1] sin[j] sign, with a cosine and a sine for each of the 2 * pairs.
  void (*rotate_neighbours)(const RotationRow& row);

  /// The largest of scale * x. A NaN may be missed here; it then shows in the exponentials.
  float (*largest)(const void* x, float scale, int64_t n);
  /// The sum of exp(f(x) - shift), for the options' adjustment f. The optional `by_column` gets
  /// each term times f'(x).
  double (*exponentials)(const LogitOptions& options, const void* x, float shift, float* by_column,
                         int64_t n);
  void (*store_scaled)(const float* by_column, float factor, void* out, int64_t n);
};

struct KernelsByType {
  const TypedKernels* f32;
  const TypedKernels* bf16;
  const TypedKernels* f16;  ///< A target may lack these.

  const TypedKernels* of(DType dtype) const {
    if (dtype == DType::f32) return f32;
    if (dtype == DType::bf16) return bf16;
    return dtype == DType::f16 ? f16 : nullptr;
  }
};

}  // namespace bevatron::cpu
