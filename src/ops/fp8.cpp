#include "ops/fp8.h"

#include <cmath>

#include "ops/reference.h"
#include "ops/trial.h"

namespace bevatron {

using namespace reference;

namespace {

void check_fp8(Trial& t) {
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
  for (const bool use_largest : {false, true}) {
    t.run(ScaleUpdate{t.list(DType::f32, {-1, 0, 0.5, 9, std::numeric_limits<double>::infinity()}),
                      t.dense(DType::f32, {5, 4}, 0, 2), t.dense(DType::f32, {5}, 1, 2), 448,
                      use_largest});
  }
}

}  // namespace

void Quantize::reference() const {
  define(out, [&](int64_t r, int64_t c) {
    const double value = element(x, r, c);
    const double magnitude = std::isnan(value) ? kInfinity : std::abs(value);
    if (amax) set_element(amax, 0, 0, std::max(element(amax, 0), magnitude));
    return value * element(scale, 0);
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
