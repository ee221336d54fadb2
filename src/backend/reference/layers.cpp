// The reference ops that a layer's forward and backward passes use, attention apart.

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include "backend/reference/elements.h"
#include "backend/reference/reference_backend.h"

namespace bevatron {

using namespace reference;

namespace {

/// For swiglu, the function of the gate.
double activate(Activation kind, double x) {
  switch (kind) {
    case Activation::gelu_tanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    case Activation::gelu_erf: return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
    case Activation::squared_relu: return x < 0 ? 0 : x * x;
    case Activation::quick_gelu: return x / (1 + std::exp(-1.702 * x));
    default: return x / (1 + std::exp(-x));
  }
}

double slope(Activation kind, double x) {
  constexpr double kStep = 1e-6;
  return (activate(kind, x + kStep) - activate(kind, x - kStep)) / (2 * kStep);
}

/// The rows of x with mean zero (under LayerNorm) and mean square one.
struct Normalized {
  Normalized(const NormOptions& options, const Tensor& x)
      : values(Tensor::on_host(DType::f64, x.shape())) {
    const auto width = static_cast<double>(x.cols());
    for (int64_t r = 0; r < x.rows(); ++r) {
      const double sum = sum_over(x.cols(), [&](int64_t c) { return element(x, r, c); });
      const double mean = options.kind == NormKind::layer ? sum / width : 0;
      const auto centered = [&](int64_t c) { return element(x, r, c) - mean; };
      const double squares =
          sum_over(x.cols(), [&](int64_t c) { return centered(c) * centered(c); });
      scales.push_back(1 / std::sqrt(squares / width + options.epsilon));
      define(values.slice_rows(r, 1), [&](int64_t, int64_t c) { return centered(c) * scales[r]; });
    }
  }

  Tensor values;
  std::vector<double> scales;
};

double factor_of(const RowNorm& norm, int64_t row) {
  if (!norm.squares) return 1;
  return 1 / std::sqrt(element(norm.squares, row) / static_cast<double>(norm.width) + norm.epsilon);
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
Tensor as_doubles(const Tensor& matrix, bool transpose) {
  Tensor wide =
      Tensor::on_host(DType::f64, transpose ? Shape{matrix.cols(), matrix.rows()} : matrix.shape());
  define(wide, [&](int64_t r, int64_t c) {
    return transpose ? element(matrix, c, r) : element(matrix, r, c);
  });
  return wide;
}

}  // namespace

void ReferenceBackend::fill(const Tensor& out, float value) {
  define(out, [&](int64_t, int64_t) { return value; });
}

void ReferenceBackend::fill_normal(const Tensor& out, RandomKey key, double deviation,
                                   int64_t first_row, int64_t first_col) {
  define(out, [&](int64_t r, int64_t c) {
    const auto uniform = [&](int64_t half) {
      return ((random_bits(key.with(first_row + r), 2 * (first_col + c) + half) >> 8) + 1) *
             0x1p-24;
    };
    return deviation * std::sqrt(-2 * std::log(uniform(0))) *
           std::cos(2 * std::numbers::pi * uniform(1));
  });
}

void ReferenceBackend::copy(const Tensor& from, const Tensor& to) { copy_on_host(from, to); }

void ReferenceBackend::dropout_add(const DropoutAdd& op) {
  define(op.out, [&](int64_t r, int64_t c) {
    const double factor = dropout_factor(op.dropout, token_stream(op.dropout, r), c);
    return element_or(0, op.residual, r, c) +
           factor * (element(op.x, r, c) + element_or(0, op.bias, c));
  });
}

void ReferenceBackend::activation(Activation kind, const Tensor& x, const Tensor& out) {
  define(out, [&](int64_t r, int64_t c) {
    return activate(kind, element(x, r, c)) * (is_gated(kind) ? element(x, r, out.cols() + c) : 1);
  });
}

void ReferenceBackend::activation_backward(Activation kind, const Tensor& x, const Tensor& out_grad,
                                           const Tensor& x_grad) {
  const int64_t width = out_grad.cols();
  define(x_grad, [&](int64_t r, int64_t c) {
    const double grad = element(out_grad, r, c % width);
    if (c >= width) return grad * activate(kind, element(x, r, c - width));
    return grad * slope(kind, element(x, r, c)) * (is_gated(kind) ? element(x, r, width + c) : 1);
  });
}

void ReferenceBackend::matmul(const Matmul& op) {
  const Tensor rows = as_doubles(op.a, op.transpose_a);
  const Tensor columns = as_doubles(op.b, !op.transpose_b);
  const double scale = element_or(1, op.a_scale, 0) * element_or(1, op.b_scale, 0);
  define(op.out, [&](int64_t r, int64_t c) {
    const auto* a = rows.data<double>(r);
    const auto* b = columns.data<double>(c);
    return sum_over(op.depth(), [&](int64_t k) { return a[k] * b[k]; }) / scale +
           element_or(0, op.bias, c) + element_or(0, op.addend, r, c);
  });
}

void ReferenceBackend::sum_rows(const Tensor& x, const GradientSink& out) {
  sum_into(out, x.rows(), [&](int64_t r, int64_t c) { return element(x, r, c); });
}

void ReferenceBackend::norm(const NormOptions& options, const Tensor& x, const Tensor& gain,
                            const Tensor& bias, const Tensor& out) {
  const Normalized normal(options, x);
  define(out, [&](int64_t r, int64_t c) {
    return element(normal.values, r, c) * (element(gain, c) + (options.zero_centered ? 1 : 0)) +
           element_or(0, bias, c);
  });
}

void ReferenceBackend::norm_backward(const NormBackward& op) {
  const Normalized normal(op.options, op.x);
  const int64_t width = op.x.cols();
  const auto share = 1 / static_cast<double>(width);
  for (int64_t r = 0; r < op.x.rows(); ++r) {
    const auto value = [&](int64_t c) { return element(normal.values, r, c); };
    const auto grad = [&](int64_t c) {
      return element(op.out_grad, r, c) *
             (element(op.gain, c) + (op.options.zero_centered ? 1 : 0));
    };
    const double mean = op.options.kind == NormKind::layer ? sum_over(width, grad) * share : 0;
    const double aligned = sum_over(width, [&](int64_t c) { return grad(c) * value(c); }) * share;
    define(op.x_grad.slice_rows(r, 1), [&](int64_t, int64_t c) {
      return (grad(c) - mean - value(c) * aligned) * normal.scales[r] +
             element_or(0, op.addend, r, c);
    });
  }
  sum_into(op.gain_grad, op.x.rows(), [&](int64_t r, int64_t c) {
    return element(op.out_grad, r, c) * element(normal.values, r, c);
  });
  sum_rows(op.out_grad, op.bias_grad);
}

void ReferenceBackend::dot_rows(const Tensor& a, const Tensor& b, const Tensor& gain,
                                const Tensor& out) {
  define(out, [&](int64_t r, int64_t) {
    return sum_over(a.cols(), [&](int64_t c) {
      return element(a, r, c) * element(b, r, c) * element_or(1, gain, c);
    });
  });
}

void ReferenceBackend::scale_channels(const ChannelScale& op) {
  define(op.out, [&](int64_t r, int64_t c) {
    return element(op.x, r, c) * factor_of(op.norm, r) * element(op.gain, c) +
           element_or(0, op.addend, r, c);
  });
}

void ReferenceBackend::scale_channels_backward(const ChannelScaleBackward& op) {
  sum_into(op.gain_grad, op.x.rows(), [&](int64_t r, int64_t c) {
    return element(op.out_grad, r, c) * element(op.x, r, c) * factor_of(op.norm, r);
  });
  define(op.x_grad, [&](int64_t r, int64_t c) {
    const double factor = factor_of(op.norm, r);
    const double mean_dot = element_or(0, op.dots, r) / static_cast<double>(op.norm.width);
    return factor * (element(op.gain, c) * element(op.out_grad, r, c) -
                     element(op.x, r, c) * factor * factor * mean_dot);
  });
}

void ReferenceBackend::rotate(const Rotation& op) {
  const Tensor before = as_doubles(op.x, false);
  const int64_t pairs = op.table.cols() / 2;
  define(op.x, [&](int64_t r, int64_t c) {
    const int64_t channel = c % op.head_size;
    if (channel >= 2 * pairs) return element(before, r, c);
    const int64_t pair = op.interleaved ? channel / 2 : channel % pairs;
    const int64_t distance = op.interleaved ? 1 : pairs;
    const bool first = channel / distance % 2 == 0;
    const double cos = element(op.table, index_at(op.positions, r), pair);
    const double sin = element(op.table, index_at(op.positions, r), pairs + pair);
    return element(before, r, c) * cos + element(before, r, first ? c + distance : c - distance) *
                                             (first == op.inverse ? sin : -sin);
  });
}

void ReferenceBackend::gather_rows(const RowLookup& lookup, const Tensor& out) {
  define(out, [&](int64_t token, int64_t c) {
    const int64_t row = index_at(lookup.ids, token) - lookup.first_id;
    return row >= 0 && row < lookup.table.rows() ? element(lookup.table, row, c) : 0;
  });
}

void ReferenceBackend::scatter_add_rows(const Tensor& rows, const RowLookup& lookup) {
  for (int64_t token = 0; token < rows.rows(); ++token) {
    const int64_t row = index_at(lookup.ids, token) - lookup.first_id;
    if (row < 0 || row >= lookup.table.rows()) continue;
    for (int64_t c = 0; c < rows.cols(); ++c) add_to(lookup.table, row, c, element(rows, token, c));
  }
}

}  // namespace bevatron
