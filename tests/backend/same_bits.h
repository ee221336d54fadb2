#pragma once

#include <gtest/gtest.h>

#include <cstring>

#include "backend/backend.h"
#include "ops/trial.h"

namespace bevatron::test {

/// What the backward kernels find in passing must have the bits of the ops that it stands for, or
/// training would depend on what is recomputed and what is kept.
inline void expect_side_results_to_the_bit(Backend& backend) {
  const auto expect_same = [&](const Tensor& actual, const Tensor& expected, const char* what) {
    const Tensor left = backend.to_host(actual);
    const Tensor right = backend.to_host(expected);
    EXPECT_EQ(std::memcmp(left.address(), right.address(), left.byte_count()), 0) << what;
  };
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
    for (const Shape shape : {Shape{70, 333}, Shape{19, 776}, Shape{2, 4104}}) {
      SCOPED_TRACE(
          fmt::format("{}, {}, {} columns", backend.description(), name_of(dtype), shape.cols));
      Trial t(backend, dtype, /*aligned=*/true);
      const Tensor x = t.matrix(shape, 4);
      const Tensor grad = t.matrix(shape);
      const Tensor other = t.matrix(shape);
      const auto result = [&] { return backend.empty(dtype, shape); };
      for (const NormKind kind : {NormKind::layer, NormKind::rms}) {
        const Normalize norm{{kind}, x, t.vector(shape.cols), t.vector(shape.cols), result()};
        const SumRows sum{other, {backend.empty(DType::f32, {shape.cols})}};
        const NormBackward both{norm.options, x,        norm.gain,
                                grad,         other,    result(),
                                {},           {},       {backend.empty_like(sum.out.sum)},
                                result(),     norm.bias};
        t.run(norm);
        t.run(sum);
        t.run(both);
        expect_same(both.out, norm.out, "the norm");
        expect_same(both.addend_sum.sum, sum.out.sum, "the addend's sum");
      }
      const Tensor scales = t.dense(DType::f32, {shape.rows}, -2, 2);
      for (const auto& [kind, gated_kind] : kActivationForms) {
        const Activate activate{kind, x, result(), other, {}, scales};
        const ActivateBackward both{
            kind,    x, grad, result(), other, result(), {}, scales, backend.empty_like(scales),
            result()};
        t.run(activate);
        t.run(both);
        expect_same(both.out, activate.out, "the activation");
      }
    }
  }
}

}  // namespace bevatron::test
