#include "ops/norm.h"

#include <cmath>

#include "ops/reference.h"
#include "ops/trial.h"

namespace bevatron {

using namespace reference;

namespace {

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

/// A copy in double precision, with a row for each run of `width` columns.
Tensor by_run(const Tensor& rows, int64_t width) {
  return as_doubles(rows, false).reshape({rows.count() / width, width});
}

constexpr NormOptions kNorms[] = {{NormKind::layer, 1e-5, false},
                                  {NormKind::layer, 1e-2, true},
                                  {NormKind::rms, 1e-6, false},
                                  {NormKind::rms, 1e-6, true}};

void check_norm(Trial& t) {
  for (const NormOptions& options : kNorms) {
    for (const Shape shape : kRowShapes) {
      const bool layer = options.kind == NormKind::layer;
      const auto sink = [&] {
        return GradientSink{t.dense(DType::f32, {shape.cols}, -1, 1), layer};
      };
      const Tensor x = t.dense(t.dtype, shape, 1, 5);
      const Tensor gain = t.vector(shape.cols);
      t.run(Normalize{options, x, gain, layer ? t.vector(shape.cols) : Tensor(), t.matrix(shape)});
      t.run(NormBackward{options, x, gain, t.matrix(shape), layer ? t.matrix(shape) : Tensor(),
                         t.matrix(shape), sink(), layer ? sink() : GradientSink()});
      const Tensor grad = t.matrix(shape);
      t.run(NormBackward{options,
                         x,
                         gain,
                         grad,
                         t.matrix(shape),
                         t.matrix(shape),
                         options.zero_centered ? GradientSink() : sink(),
                         {},
                         sink(),
                         grad,
                         layer ? t.vector(shape.cols) : Tensor()});
    }
    for (const int64_t head_size : {5, 80}) {
      const Shape shape{77, 3 * head_size};
      const auto sink = [&] { return GradientSink{t.dense(DType::f32, {head_size}, -1, 1), true}; };
      const Tensor x = t.matrix(shape, 4);
      const Tensor gain = t.vector(head_size);
      const Tensor grad = t.matrix(shape);
      t.run(Normalize{options, x, gain, t.vector(head_size), t.matrix(shape)});
      t.run(NormBackward{options, x, gain, grad, t.matrix(shape), grad, sink(), sink()});
    }
  }
}

}  // namespace

void Normalize::reference() const {
  const int64_t width = gain.count();
  const Tensor normal = Normalized(options, by_run(x, width)).values.reshape(x.shape());
  define(out, [&](int64_t r, int64_t c) {
    return element(normal, r, c) * (element(gain, c % width) + (options.zero_centered ? 1 : 0)) +
           element_or(0, bias, c % width);
  });
}

void NormBackward::reference() const {
  const int64_t width = gain.count();
  const int64_t runs = x.cols() / width;
  const Normalized normal(options, by_run(x, width));
  const Tensor grads = by_run(out_grad, width);
  const auto share = 1 / static_cast<double>(width);
  for (int64_t r = 0; r < grads.rows(); ++r) {
    const auto value = [&](int64_t c) { return element(normal.values, r, c); };
    const auto grad = [&](int64_t c) {
      return element(grads, r, c) * (element(gain, c) + (options.zero_centered ? 1 : 0));
    };
    const double mean = options.kind == NormKind::layer ? sum_over(width, grad) * share : 0;
    const double aligned = sum_over(width, [&](int64_t c) { return grad(c) * value(c); }) * share;
    const int64_t first = r % runs * width;
    define(x_grad.slice_rows(r / runs, 1).slice_cols(first, width), [&](int64_t, int64_t c) {
      return (grad(c) - mean - value(c) * aligned) * normal.scales[r] +
             element_or(0, addend, r / runs, first + c);
    });
  }
  sum_into(gain_grad, grads.rows(), [&](int64_t r, int64_t c) {
    return element(grads, r, c) * element(normal.values, r, c);
  });
  SumRows{grads, bias_grad}.reference();
  SumRows{addend, addend_sum}.reference();
  if (out) Normalize{options, x, gain, bias, out}.reference();
}

Check Normalize::check() { return {"norm", check_norm}; }

}  // namespace bevatron
