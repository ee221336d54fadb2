#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/op.h"
#include "tensor/host.h"

// The vocabulary in which the reference ops are written.

namespace bevatron::reference {

/// out(r, c) = value(r, c)
template <class Value>
void define(const Tensor& out, const Value& value) {
  for (int64_t r = 0; r < out.rows(); ++r) {
    for (int64_t c = 0; c < out.cols(); ++c) set_element(out, r, c, value(r, c));
  }
}

template <class Term>
double sum_over(int64_t count, const Term& term) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += term(i);
  return sum;
}

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

template <class Term>
double max_over(int64_t count, const Term& term) {
  double max = -kInfinity;
  for (int64_t i = 0; i < count; ++i) max = std::max(max, term(i));
  return max;
}

/// A cap of 0 stands for none.
inline double soft_capped(double x, double cap) { return cap > 0 ? cap * std::tanh(x / cap) : x; }
inline double soft_cap_slope(double x, double cap) {
  return cap > 0 ? std::pow(std::cosh(x / cap), -2) : 1;
}

inline double element_or(double absent, const Tensor& tensor, int64_t row, int64_t col = 0) {
  return tensor ? element(tensor, row, col) : absent;
}

inline int64_t index_at(const Tensor& indices, int64_t row) { return *indices.data<int32_t>(row); }

inline void add_to(const Tensor& tensor, int64_t row, int64_t col, double value) {
  set_element(tensor, row, col, element(tensor, row, col) + value);
}

template <class Term>
void sum_into(const GradientSink& sink, int64_t rows, const Term& term) {
  if (!sink.sum) return;
  define(sink.sum, [&](int64_t c, int64_t) {
    return (sink.accumulate ? element(sink.sum, c) : 0) +
           sum_over(rows, [&](int64_t r) { return term(r, c); });
  });
}

/// `matrix`, or its transpose, in double precision.
inline Tensor as_doubles(const Tensor& matrix, bool transpose) {
  Tensor wide =
      Tensor::on_host(DType::f64, transpose ? Shape{matrix.cols(), matrix.rows()} : matrix.shape());
  define(wide, [&](int64_t r, int64_t c) {
    return transpose ? element(matrix, c, r) : element(matrix, r, c);
  });
  return wide;
}

inline RandomKey token_stream(const Dropout& dropout, int64_t token) {
  return dropout ? dropout.key.with(*dropout.token_keys.data<int64_t>(token)) : RandomKey{};
}

inline double dropout_factor(const Dropout& dropout, RandomKey stream, int64_t index) {
  return random_bits(stream, index) >= dropout.threshold() ? 1 / (1 - dropout.rate) : 0;
}

}  // namespace bevatron::reference
