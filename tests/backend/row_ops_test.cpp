// The CPU's kernels that load and store narrow values themselves.

#include <gtest/gtest.h>

#include <cmath>

#include "backend/cpu/cpu_backend.h"
#include "backend/same_bits.h"
#include "backend/selftest.h"
#include "tensor/host.h"

namespace bevatron::cpu {
namespace {

TEST(RowOps, BackwardKernelsGiveSideResultsToTheBit) {
  for (const Kernels& kernels : supported_kernels()) {
    CpuBackend backend(2, kernels);
    test::expect_side_results_to_the_bit(backend);
  }
}

TEST(RowOps, ASumOfNarrowValuesRoundsTiesToEven) {
  for (const Kernels& kernels : supported_kernels()) {
    CpuBackend backend(1, kernels);
    Trial t(backend, DType::bf16);
    const Shape shape{9, 101};
    const DropoutAdd sum{
        .x = t.matrix(shape), .residual = t.matrix(shape), .out = backend.empty(t.dtype, shape)};
    DropoutAdd exact = sum;
    exact.out = backend.empty_like(sum.out);
    backend.run(sum);
    exact.reference();
    EXPECT_TRUE(std::ranges::equal(sum.out.bytes(), exact.out.bytes())) << kernels.target;
  }
}

TEST(RowOps, WhatIsNotFiniteStaysSoInEveryLane) {
  constexpr Shape kShape{1, 37};
  for (const Kernels& kernels : supported_kernels()) {
    CpuBackend backend(1, kernels);
    // Each type's infinity, and the NaNs whose rounding would carry the furthest.
    for (const auto& [dtype, code] : {std::pair<DType, uint16_t>{DType::bf16, 0x7F80},
                                      {DType::bf16, 0x7FFF},
                                      {DType::bf16, 0xFFFF},
                                      {DType::f16, 0x7C00},
                                      {DType::f16, 0xFFFF}}) {
      for (int64_t col = 0; col < kShape.cols; ++col) {
        SCOPED_TRACE(fmt::format("{}, {:x} in column {}", kernels.target, code, col));
        Trial t(backend, dtype);
        const Tensor good = t.dense(dtype, kShape, 0.5, 1);
        const Tensor bad = t.matrix(kShape);
        const Tensor out = t.matrix(kShape);
        std::memcpy(bad.address(0, col), &code, sizeof(code));
        const auto spoils = [&](const auto& op) {
          backend.run(Fill{out, 0});
          backend.run(op);
          return !std::isfinite(element(out, 0, col));
        };
        for (const auto& [kind, gated_kind] : kActivationForms) {
          const bool is_bounded = kind == Activation::sigmoid && !std::isnan(element(bad, 0, col));
          EXPECT_EQ(spoils(Activate{kind, bad, out}), !is_bounded) << static_cast<int>(kind);
          EXPECT_TRUE(spoils(ActivateBackward{kind, good, bad, out})) << static_cast<int>(kind);
        }
        for (const NormKind kind : {NormKind::layer, NormKind::rms}) {
          EXPECT_TRUE(spoils(Normalize{{kind}, bad, good.flatten(), {}, out}));
          EXPECT_TRUE(spoils(NormBackward{{kind}, good, good.flatten(), bad, {}, out}));
        }
        EXPECT_TRUE(spoils(DropoutAdd{.x = good, .residual = bad, .out = out}));
        const Tensor loss = backend.zeros(DType::f64, {1});
        backend.run(CrossEntropy{
            {bad, backend.zeros(DType::i32, {1})}, {}, t.list(DType::f32, {1}), loss, true});
        EXPECT_TRUE(std::isnan(element(loss, 0)) && std::isnan(element(bad, 0, col)));
      }
    }
  }
}

TEST(RowOps, MixedTypesLongRowsAndLargeMeansMatchTheReference) {
  const Check check{
      "rows", [](Trial& t) {
        const auto sink = [&](int64_t width) {
          return GradientSink{t.dense(DType::f32, {width}, -1, 1), true};
        };
        const Shape shape{41, 301};
        const Tensor wide = t.matrix(DType::f32, shape);
        const Tensor grad = t.matrix(shape);
        t.run(NormBackward{{},
                           wide,
                           t.vector(shape.cols),
                           grad,
                           t.matrix(DType::f32, shape),
                           t.matrix(shape),
                           sink(shape.cols),
                           sink(shape.cols),
                           sink(shape.cols),
                           grad,
                           t.vector(shape.cols)});
        t.run(DropoutAdd{t.matrix(shape), t.vector(shape.cols), wide, t.dropout(0.2, shape.rows),
                         t.matrix(DType::f32, shape), 1, 0, sink(shape.cols)});
        t.run(SumRows{t.matrix({18, 8201}), sink(8201)});
        const Shape wider{3, 2203};
        for (const Activation kind : {Activation::gelu_tanh, Activation::silu}) {
          t.run(ActivateBackward{.kind = kind,
                                 .x = t.matrix(wider, 5),
                                 .out_grad = t.matrix(wider),
                                 .x_grad = t.matrix(wider),
                                 .out = t.matrix(wider),
                                 .x_grad_sum = sink(wider.cols)});
        }
        t.run(CrossEntropy{{t.matrix(wider, 9), t.list(DType::i32, {0, 2047, 2202})},
                           {},
                           t.list(DType::f32, {1, 2, 3}),
                           t.list(DType::f64, {0}),
                           true});
        t.run(Normalize{
            {}, t.dense(t.dtype, shape, 60, 68), t.vector(shape.cols), {}, t.matrix(shape)});
      }};
  for (const Kernels& kernels : supported_kernels()) {
    CpuBackend backend(2, kernels);
    for (const auto& result :
         selftest::compare_with_reference(std::array<Backend*, 1>{&backend}, {check}))
      EXPECT_TRUE(result.passed())
          << result.backend << ", " << name_of(result.dtype) << ": " << result.detail;
  }
}

TEST(RowOps, AThousandRowsGiveATaskToEachOf64Threads) {
  for (const Shape shape :
       {Shape{1024, 768}, {1024, 3072}, {512, 50304}, {4096, 256}, {4096, 704}}) {
    EXPECT_GE(ceil_div(shape.rows, rows_per_task(shape)), 128);
    if (shape.rows >= 1024) {
      EXPECT_GE(ceil_div(shape.rows, rows_per_partial(shape)), 64);
    }
  }
}

}  // namespace
}  // namespace bevatron::cpu
