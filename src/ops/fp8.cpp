#include "ops/fp8.h"

#include <cmath>

#include "ops/reference.h"
#include "ops/trial.h"
#include "tensor/float_formats.h"

namespace bevatron {

using namespace reference;

namespace {

void check_fp8_rounding(Trial& t) {
  for (const Shape block : {Shape{1, 128}, Shape{128, 1}, Shape{128, 128}, Shape{1, 32},
                            Shape{32, 1}, Shape{35, 11}, Shape{150, 139}}) {
    const DType format = block.rows == 1 ? DType::e5m2 : DType::e4m3;
    for (const Shape shape : {Shape{150, 139}, Shape{131, 136}})  // A GPU packs the second's rows.
      t.run(RoundToFp8{t.matrix(shape, 7.5), t.matrix(shape), format, block});
  }
  // Whether the small values underflow depends on their block, and on which side of 1.75 it ends.
  const std::vector<double> values{1.75, 0x3p-18, 1.7578125, 0x3p-18, 0,         0,
                                   -96,  0x1p-11, 0x5p-22,   0x1p-24, kInfinity, 0.3};
  for (const Shape block : {Shape{1, 2}, Shape{2, 1}, Shape{3, 4}}) {
    const Tensor x = t.list(t.dtype, values).reshape({3, 4});
    t.run(RoundToFp8{x, x, DType::e4m3, block});
  }
}

void check_fp8(Trial& t) {
  check_fp8_rounding(t);
  t.run(Quantize{.x = t.matrix({33, 70}, 3), .amax = t.list(DType::f32, {0})});
  const auto quantized = [&](DType type, Shape shape, double scale) {
    const Tensor out = t.matrix(type, shape);
    t.run(Quantize{t.matrix(shape, 4), t.list(DType::f32, {scale}), out, t.list(DType::f32, {-1})});
    return out;
  };
  t.run(Matmul{.a = quantized(DType::e5m2, {21, 403}, 2e4),  // Some values saturate.
               .b = quantized(DType::e4m3, {70, 403}, 128),
               .out = t.matrix({21, 70}),
               .transpose_b = true,
               .bias = t.vector(70),
               .a_scale = t.list(DType::f32, {2e4}),
               .b_scale = t.list(DType::f32, {128})});
  quantized(DType::e4m3, {9, 50}, 0.01);
  for (const Shape shape : {Shape{80, 72}, Shape{37, 21}}) {
    const Tensor scale = t.list(DType::f32, {64});
    const Shape turned{shape.cols, shape.rows};
    t.run(Quantize{t.matrix(shape, 9), scale, {}, {}, t.matrix(DType::e4m3, turned)});
    t.run(Quantize{t.matrix(shape, 9), scale, t.matrix(DType::e5m2, shape),
                   t.list(DType::f32, {-1}), t.matrix(DType::e5m2, turned)});
  }
  for (const bool use_largest : {false, true}) {
    t.run(ScaleUpdate{t.list(DType::f32, {-1, 0, 0.5, 9, std::numeric_limits<double>::infinity()}),
                      t.dense(DType::f32, {5, 4}, 0, 2), t.dense(DType::f32, {5}, 1, 2), 448,
                      use_largest});
  }
}

}  // namespace

void Quantize::reference() const {
  for (int64_t i = 0; amax && i < x.count(); ++i) {
    const double value = element(x, i / x.cols(), i % x.cols());
    const double magnitude = std::isnan(value) ? kInfinity : std::abs(value);
    set_element(amax, 0, 0, std::max(element(amax, 0), magnitude));
  }
  const auto scaled = [&](int64_t r, int64_t c) { return element(x, r, c) * element(scale, 0); };
  define(out, scaled);
  define(transposed, [&](int64_t c, int64_t r) { return scaled(r, c); });
}

void RoundToFp8::reference() const {
  const SmallFloat& narrow = format == DType::e4m3 ? kE4M3 : kE5M2;
  const double limit = narrow.to_float(narrow.largest);
  std::vector<double> scales(blocks().count(), std::ldexp(1.0, kMaxShift));
  const auto scale_at = [&](int64_t r, int64_t c) -> double& {
    return scales[r / block.rows * blocks().cols + c / block.cols];
  };
  for (int64_t r = 0; r < x.rows(); ++r) {
    for (int64_t c = 0; c < x.cols(); ++c) {
      const double magnitude = std::abs(element(x, r, c));
      double& scale = scale_at(r, c);
      while (std::isfinite(magnitude) && magnitude * scale > limit) scale /= 2;
    }
  }
  define(out, [&](int64_t r, int64_t c) {
    const double value = element(x, r, c);
    if (!std::isfinite(value)) return value;
    const double scale = scale_at(r, c);
    return narrow.to_float(narrow.from_float(static_cast<float>(value * scale))) / scale;
  });
}

void ScaleUpdate::reference() const {
  for (int64_t cast = 0; cast < history.rows(); ++cast) {
    if (element(amax, cast) < 0) continue;
    for (int64_t age = history.cols() - 1; age >= 0; --age) {
      set_element(history, cast, age,
                  age > 0 ? element(history, cast, age - 1) : element(amax, cast));
    }
    const double largest = max_over(use_largest ? history.cols() : 1,
                                    [&](int64_t age) { return element(history, cast, age); });
    if (largest > 0 && largest < kInfinity) set_element(scales, cast, 0, limit / largest);
  }
}

Check Quantize::check() { return {"fp8", check_fp8}; }

}  // namespace bevatron
