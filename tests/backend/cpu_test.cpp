#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <limits>
#include <memory>

#include "backend/cpu/cpu_backend.h"
#include "backend/selftest.h"
#include "ops/trial.h"
#include "tensor/host.h"

namespace bevatron::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

TEST(CpuBackend, EveryOpMatchesItsReferenceOnEveryTarget) {
  std::vector<std::unique_ptr<Backend>> owned;
  std::vector<Backend*> backends;
  for (const Kernels& kernels : supported_kernels()) {
    auto backend = std::make_unique<CpuBackend>(2, kernels);
    backend->poison_scratch();
    backends.push_back(owned.emplace_back(std::move(backend)).get());
  }
  const auto results = selftest::compare_with_reference(backends);
  EXPECT_EQ(results.size(), 3 * all_checks().size() * backends.size());
  for (const selftest::Result& result : results) {
    EXPECT_TRUE(result.passed()) << result.backend << ", " << result.op << ", "
                                 << name_of(result.dtype) << ": " << result.detail;
  }
}

TEST(CpuBackend, ResultsDoNotDependOnTheThreadCount) {
  CpuBackend one(1);
  CpuBackend five(5);
  for (const Check& check : all_checks()) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      Trial first(one, dtype);
      Trial second(five, dtype);
      check.run(first);
      check.run(second);
      for (size_t i = 0; i < first.frames().size(); ++i) {
        const auto bytes = first.frames()[i].bytes();
        EXPECT_EQ(std::memcmp(bytes.data(), second.frames()[i].address(), bytes.size()), 0)
            << check.op << ", operand " << i;
      }
    }
  }
}

TEST(CpuBackend, AProductsRowHasTheSameBitsAmongAnyOthers) {
  for (const Kernels& kernels : supported_kernels()) {
    CpuBackend backend(2, kernels);
    for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
      for (const auto [cols, depth] : {Shape{37, 5}, {64, 768}, {101, 1031}}) {
        Trial t(backend, dtype);
        const Matmul all{.a = t.matrix({70, depth}),
                         .b = t.matrix({cols, depth}),
                         .out = t.matrix(DType::f32, {70, cols}),
                         .transpose_b = true,
                         .bias = t.vector(cols),
                         .addend = t.matrix(DType::f32, {70, cols})};
        backend.run(all);
        for (const int64_t rows : {1, 2, 4, 7, 9, 16, 33, 64, 65}) {
          Matmul few = all;
          few.a = all.a.slice_rows(3, rows);
          few.addend = all.addend.slice_rows(3, rows);
          few.out = backend.empty(DType::f32, {rows, cols});
          backend.run(few);
          for (int64_t row = 0; row < rows; ++row) {
            ASSERT_EQ(
                std::memcmp(few.out.address(row), all.out.address(3 + row), cols * sizeof(float)),
                0)
                << kernels.target << ", " << name_of(dtype) << ", " << rows << " x " << depth;
          }
        }
      }
    }
  }
}

// The selftest's products fit one block.
TEST(CpuBackend, WideProductsEqualTheirColumnsTakenAFewAtATime) {
  constexpr Shape kOut{103, 2900};
  constexpr int64_t kFew = 50;
  for (const Kernels& kernels : {supported_kernels().front(), supported_kernels().back()}) {
    CpuBackend backend(1, kernels);
    for (const auto& [transpose_a, depth] : {std::pair{false, 512}, {false, 1101}, {true, 1101}}) {
      for (const DType out : {DType::f32, DType::bf16}) {
        Trial t(backend, DType::bf16);
        const auto noise = [&](DType dtype, Shape shape) {
          const Tensor values = backend.empty(dtype, shape);
          backend.run(FillNormal{values, RandomKey{1}.with(shape.count()), 1, 0, 0});
          return values;
        };
        const Matmul all{
            .a = noise(t.dtype, transpose_a ? Shape{depth, kOut.rows} : Shape{kOut.rows, depth}),
            .b = noise(t.dtype, {depth, kOut.cols}),
            .out = backend.empty(out, kOut),
            .transpose_a = transpose_a,
            .bias = t.vector(kOut.cols),
            .addend = noise(out, kOut)};
        const Tensor pieced = backend.empty_like(all.out);
        backend.run(all);
        for (int64_t col = 0; col < kOut.cols; col += kFew) {
          backend.run(Matmul{all.a, all.b.slice_cols(col, kFew), pieced.slice_cols(col, kFew),
                             transpose_a, false, all.bias.slice_rows(col, kFew),
                             all.addend.slice_cols(col, kFew)});
        }
        EXPECT_EQ(std::memcmp(pieced.address(), all.out.address(), pieced.byte_count()), 0)
            << kernels.target << ", " << name_of(out) << ", " << depth << ", " << transpose_a;
      }
    }
  }
}

TEST(CpuBackend, ManyThreadsShareASmallOutputsDepthAndGiveTheSameBits) {
  for (const Kernels& kernels : {supported_kernels().front(), supported_kernels().back()}) {
    CpuBackend one(1, kernels);
    CpuBackend many(16, kernels);
    for (const DType dtype : {DType::f32, DType::bf16}) {
      for (const bool transposed : {false, true}) {
        Trial t(one, dtype);
        const Shape side = transposed ? Shape{9001, 70} : Shape{70, 9001};
        const Matmul op{t.matrix(side), t.matrix(side), one.empty(dtype, {70, 70}), transposed,
                        !transposed,    t.vector(70),   t.matrix({70, 70})};
        one.run(op);
        Matmul shared = op;
        shared.out = one.empty_like(op.out);
        std::vector<Burst> bursts;
        many.log_bursts(&bursts);
        many.run(shared);
        many.log_bursts(nullptr);
        EXPECT_EQ(bursts.size(), 2U);  // The slices, and their sum.
        EXPECT_EQ(std::memcmp(shared.out.address(), op.out.address(), op.out.byte_count()), 0)
            << kernels.target << ", " << name_of(dtype) << ", " << transposed;
      }
    }
  }
}

// vdpbf16ps, as Intel's manual defines it, in plain arithmetic.
#if defined(__x86_64__)
TEST(CpuBackend, PairsAreSummedAsTheInstructionDefines) {
  for (const Kernels& kernels : supported_kernels()) {
    if (!kernels.product.takes_pairs) continue;
    CpuBackend backend(1, kernels);
    Trial t(backend, DType::bf16);
    const Matmul op{t.matrix({13, 200}), t.matrix({200, 70}), t.matrix(DType::f32, {13, 70})};
    backend.run(op);
    for (int64_t i = 0; i < op.out.rows(); ++i) {
      for (int64_t j = 0; j < op.out.cols(); ++j) {
        float sum = 0;
        for (int64_t k = 0; k < op.depth(); ++k)
          sum += static_cast<float>(element(op.a, i, k ^ 1) * element(op.b, k ^ 1, j));
        ASSERT_EQ(element(op.out, i, j), sum) << kernels.target;
      }
    }
  }
}
#endif

// The scalar conversions are checked against PyTorch in tests/tensor.
TEST(CpuBackend, VectorConversionsEqualScalarOnesAroundEveryValue) {
  for (const DType dtype : {DType::bf16, DType::f16, DType::e4m3, DType::e5m2}) {
    const int64_t count = int64_t{1} << (8 * size_of(dtype));
    const Tensor codes = Tensor::on_host(dtype, {count});
    for (int64_t code = 0; code < count; ++code) {
      std::memcpy(codes.address(code), &code, size_of(dtype));
    }
    std::vector<float> probes{1e30F, -1e30F, 65520, 65519.996F, 464, 61440, kInfinity};
    for (int64_t code = 0; code + 1 < count; ++code) {
      const double value = element(codes, code);
      for (const double center : {value, (value + element(codes, code + 1)) / 2}) {
        const auto probe = static_cast<float>(center);
        probes.insert(probes.end(),
                      {probe, std::nextafter(probe, kInfinity), std::nextafter(probe, -kInfinity)});
      }
    }
    for (const Kernels& kernels : supported_kernels()) {
      CpuBackend backend(1, kernels);
      const auto mismatches = [&](const Tensor& from, DType to) {
        const Tensor actual = backend.empty(to, from.shape());
        const Tensor expected = backend.empty_like(actual);
        backend.run(Copy{from, actual});
        copy_on_host(from, expected);
        int64_t found = 0;
        for (int64_t i = 0; i < from.rows(); ++i) {
          const bool both_nan = std::isnan(element(actual, i)) && std::isnan(element(expected, i));
          if (!both_nan && std::memcmp(actual.address(i), expected.address(i), size_of(to)) != 0) {
            ++found;
          }
        }
        return found;
      };
      SCOPED_TRACE(fmt::format("{} {}", kernels.target, name_of(dtype)));
      EXPECT_EQ(mismatches(codes, DType::f32), 0);
      EXPECT_EQ(mismatches(Tensor::borrow(std::span(probes)), dtype), 0);
    }
  }
}

TEST(CpuBackend, OverflowIsNeverSwallowed) {
  for (const Kernels& kernels : supported_kernels()) {
    for (const float bad : {kInfinity, std::numeric_limits<float>::quiet_NaN()}) {
      SCOPED_TRACE(fmt::format("{} {}", kernels.target, bad));
      CpuBackend backend(1, kernels);
      const Tensor x = backend.zeros(DType::f32, {1, 42});
      const Tensor out = backend.empty_like(x);
      set_element(x, 0, 20, bad);
      for (const auto kind : {Activation::gelu_tanh, Activation::gelu_erf, Activation::squared_relu,
                              Activation::swiglu}) {
        backend.run(Activate{kind, x, out.slice_cols(0, is_gated(kind) ? 21 : 42)});
        EXPECT_FALSE(std::isfinite(element(out, 0, 20)));
      }
      const Tensor stats = backend.empty(DType::f32, {1, stat_count});
      backend.run(SoftmaxStats{{x, backend.zeros(DType::i32, {1})}, stats});
      EXPECT_TRUE(std::isnan(element(stats, 0, stat_exp_sum)));
    }
  }
}

TEST(CpuBackend, NormalValuesAndDropoutHaveTheirDistributions) {
  CpuBackend backend(2);
  const Tensor x = backend.empty(DType::f32, {1000, 1000});
  backend.run(FillNormal{x, RandomKey{1}, 2, 0, 0});
  double sum = 0;
  double squares = 0;
  double fourths = 0;
  for (const double value : x.values<float>()) {
    sum += value;
    squares += value * value;
    fourths += value * value * value * value;
  }
  EXPECT_NEAR(sum / 1e6, 0, 0.01);
  EXPECT_NEAR(squares / 1e6, 4, 0.03);
  EXPECT_NEAR(fourths / 1e6, 48, 0.8);

  const Tensor keys = backend.empty(DType::i64, {1000});
  for (int64_t i = 0; i < 1000; ++i) set_element(keys, i, 0, static_cast<double>(i));
  backend.run(Fill{x, 1});
  backend.run(DropoutAdd{.x = x, .dropout = {0.25, RandomKey{2}, keys}, .out = x});
  const auto values = x.values<float>();
  for (const size_t distance : {0, 1, 2, 16, 1000}) {  // Neighbours are dropped independently.
    double both = 0;
    for (size_t i = distance; i < values.size(); ++i) {
      both += values[i] == 0 && values[i - distance] == 0 ? 1e-6 : 0;
    }
    EXPECT_NEAR(both, distance == 0 ? 0.25 : 0.0625, 0.0015) << distance;
  }
}

}  // namespace
}  // namespace bevatron::cpu
