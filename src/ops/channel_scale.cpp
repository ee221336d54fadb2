#include "ops/channel_scale.h"

#include <cmath>

#include "ops/reference.h"
#include "ops/trial.h"

namespace bevatron {

using namespace reference;

namespace {

double factor_of(const RowNorm& norm, int64_t row) {
  if (!norm.squares) return 1;
  return 1 / std::sqrt(element(norm.squares, row) / static_cast<double>(norm.width) + norm.epsilon);
}

void check_channel_scale(Trial& t) {
  for (const Shape shape : kRowShapes) {
    const Tensor x = t.matrix(shape);
    const Tensor gain = t.vector(shape.cols);
    const Tensor grad = t.matrix(shape);
    const auto sink = [&](bool accumulate) {
      return GradientSink{t.dense(DType::f32, {shape.cols}, -1, 1), accumulate};
    };
    t.run(ChannelScale{x, gain, {}, t.matrix(shape), t.matrix(shape)});
    t.run(ChannelScaleBackward{x, gain, {}, grad, {}, t.matrix(shape), sink(true)});
    t.run(ChannelScaleBackward{x, gain, {}, grad, {}, t.matrix(shape), {}});

    const Tensor sums = t.dense(DType::f32, {shape.rows, 2}, 0, 1);
    const RowNorm norm{sums.slice_cols(0, 1), 2 * shape.cols, 1e-2};
    t.run(DotRows{x, x, {}, norm.squares});
    t.run(DotRows{x, grad, gain, sums.slice_cols(1, 1)});
    t.run(ChannelScale{x, gain, norm, {}, t.matrix(shape)});
    t.run(ChannelScaleBackward{x, gain, norm, grad, sums.slice_cols(1, 1), grad, sink(false)});
  }
}

}  // namespace

void DotRows::reference() const {
  define(out, [&](int64_t r, int64_t) {
    return sum_over(a.cols(), [&](int64_t c) {
      return element(a, r, c) * element(b, r, c) * element_or(1, gain, c);
    });
  });
}

void ChannelScale::reference() const {
  define(out, [&](int64_t r, int64_t c) {
    return element(x, r, c) * factor_of(norm, r) * element(gain, c) + element_or(0, addend, r, c);
  });
}

void ChannelScaleBackward::reference() const {
  sum_into(gain_grad, x.rows(), [&](int64_t r, int64_t c) {
    return element(out_grad, r, c) * element(x, r, c) * factor_of(norm, r);
  });
  define(x_grad, [&](int64_t r, int64_t c) {
    const double factor = factor_of(norm, r);
    const double mean_dot = element_or(0, dots, r) / static_cast<double>(norm.width);
    return factor * (element(gain, c) * element(out_grad, r, c) -
                     element(x, r, c) * factor * factor * mean_dot);
  });
}

Check DotRows::check() { return {"channel scale", check_channel_scale}; }

}  // namespace bevatron
