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

constexpr NormOptions kNorms[] = {
    {NormKind::layer, 1e-5, false}, {NormKind::layer, 1e-2, true}, {NormKind::rms, 1e-6, false}};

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
    }
  }
}

}  // namespace

void Normalize::reference() const {
  const Normalized normal(options, x);
  define(out, [&](int64_t r, int64_t c) {
    return element(normal.values, r, c) * (element(gain, c) + (options.zero_centered ? 1 : 0)) +
           element_or(0, bias, c);
  });
}

void NormBackward::reference() const {
  const Normalized normal(options, x);
  const int64_t width = x.cols();
  const auto share = 1 / static_cast<double>(width);
  for (int64_t r = 0; r < x.rows(); ++r) {
    const auto value = [&](int64_t c) { return element(normal.values, r, c); };
    const auto grad = [&](int64_t c) {
      return element(out_grad, r, c) * (element(gain, c) + (options.zero_centered ? 1 : 0));
    };
    const double mean = options.kind == NormKind::layer ? sum_over(width, grad) * share : 0;
    const double aligned = sum_over(width, [&](int64_t c) { return grad(c) * value(c); }) * share;
    define(x_grad.slice_rows(r, 1), [&](int64_t, int64_t c) {
      return (grad(c) - mean - value(c) * aligned) * normal.scales[r] + element_or(0, addend, r, c);
    });
  }
  sum_into(gain_grad, x.rows(), [&](int64_t r, int64_t c) {
    return element(out_grad, r, c) * element(normal.values, r, c);
  });
  SumRows{out_grad, bias_grad}.reference();
}

Check Normalize::check() { return {"norm", check_norm}; }

}  // namespace bevatron
