#include <gtest/gtest.h>

#include <numeric>

#include "backend/cuda/host_gpu.h"
#include "backend/same_bits.h"
#include "backend/selftest.h"
#include "tensor/host.h"

namespace bevatron::cuda {
namespace {

using Fault = HostMachine::Fault;
using test::error_of;
using test::mentions;

/// Runs the checks with these names, or all.
void expect_reference_results(HostMachine& machine, const std::set<std::string_view>& ops = {}) {
  std::vector<Check> checks = gpu_checks();
  std::erase_if(checks, [&](const Check& check) {
    return !ops.empty() && !(check.aligned && ops.contains(check.op));
  });
  ASSERT_GE(checks.size(), std::max<size_t>(ops.size(), 1));
  const bool lacks_kernels = !machine.has_cudnn || machine.fault != Fault::none;
  const auto backend = make_host_backend(machine, {.may_fall_back = lacks_kernels});
  for (const auto& result : selftest::compare_with_reference(std::array{backend.get()}, checks)) {
    EXPECT_TRUE(result.passed()) << result.backend << ", " << result.op << ", "
                                 << name_of(result.dtype) << ": " << result.detail;
  }
}

TEST(CudaBackend, EveryKernelRunsAndEveryOpMatchesItsReference) {
  HostMachine machine;
  expect_reference_results(machine);
  for (const auto& name : all_kernel_names())
    EXPECT_TRUE(machine.kernels_run.contains(name)) << name;
  EXPECT_GT(machine.fp8_products, 0);
  EXPECT_GT(machine.fused_calls, 0);
}

TEST(CudaBackend, BackwardKernelsGiveSideResultsToTheBit) {
  HostMachine machine;
  test::expect_side_results_to_the_bit(*make_host_backend(machine));
}

TEST(CudaBackend, AmpereWidensFp8AndPadsItsStatistics) {
  HostMachine machine{.capability = 80};
  expect_reference_results(machine, {"fp8 units", "fused attention"});
  EXPECT_EQ(machine.fp8_products, 0);
  EXPECT_TRUE(mentions(machine.log.warnings, {"no fp8 units"}));
  EXPECT_TRUE(std::ranges::none_of(machine.plans, &AttentionShape::packed));
}

TEST(CudaBackend, DoesWithoutTheKernelsThatALibraryLacks) {
  HostMachine only_fp32{.fault = Fault::blas_has_only_fp32};
  expect_reference_results(only_fp32, {"linear layer", "fp8 units"});
  EXPECT_TRUE(mentions(only_fp32.log.warnings, {"run in fp32"}));
  HostMachine plain{.has_cudnn = false, .fault = Fault::blas_has_no_batches};
  expect_reference_results(plain, {"fused attention"});
}

TEST(CudaBackend, SelftestFailsWhereALibraryGoesUnused) {
  const auto expect_failure = [](HostMachine machine, std::string_view op,
                                 std::string_view reason) {
    std::vector<Check> checks = gpu_checks();
    std::erase_if(checks, [&](const Check& check) { return check.op != op; });
    ASSERT_EQ(checks.size(), 1);
    const auto backend = make_host_backend(machine, {.may_fall_back = false});
    for (const auto& result : selftest::compare_with_reference(std::array{backend.get()}, checks)) {
      if (result.dtype == DType::f32) continue;
      EXPECT_FALSE(result.passed()) << op;
      EXPECT_TRUE(mentions(result.detail, {reason}));
    }
  };
  expect_failure({.has_cudnn = false}, "fused attention", "cuDNN is not in use");
  expect_failure({.fault = Fault::cudnn_refuses}, "fused attention", "has no kernel for it");
  expect_failure({.fault = Fault::blas_has_only_fp32}, "linear layer", "cuBLASLt has no kernel");
  expect_failure({.fault = Fault::blas_has_only_fp32}, "fp8 units", "e4m3");
}

Tensor random(Backend& backend, DType dtype, Shape shape, int64_t seed) {
  Tensor values = backend.empty(dtype, shape);
  backend.run(FillNormal{values, RandomKey{}.with(seed), 1, 0, 0});
  return values;
}

TEST(CudaBackend, AWrongProductStopsTheRun) {
  HostMachine machine{.fault = Fault::blas_ignores_beta};
  const auto backend = make_host_backend(machine);
  const Tensor x = random(*backend, DType::bf16, {40, 16}, 1);
  const Tensor sums = random(*backend, DType::f32, {16, 16}, 2);
  EXPECT_TRUE(mentions(error_of([&] { backend->run(Matmul{x, x, sums, true, false, {}, sums}); }),
                       {"16 x 16 x 40", "bf16 transposed by bf16 to fp32", "selftest"}));
}

TEST(CudaBackend, OverflowIsNeverSwallowedNorTakenForAFault) {
  HostMachine machine;
  const auto backend = make_host_backend(machine);
  for (const float bad : {INFINITY, NAN}) {
    const Tensor x = backend->zeros(DType::f16, {1, 48});
    const Tensor out = backend->empty_like(x);
    set_element(x, 0, 20, bad);
    for (const auto kind : {Activation::gelu_tanh, Activation::gelu_erf, Activation::squared_relu,
                            Activation::swiglu, Activation::quick_gelu}) {
      backend->run(Activate{kind, x, out.slice_cols(0, is_gated(kind) ? 24 : 48)});
      EXPECT_FALSE(std::isfinite(element(out, 0, 20)));
    }
    const Tensor stats = backend->empty(DType::f32, {1, stat_count});
    backend->run(SoftmaxStats{{x, backend->zeros(DType::i32, {1})}, stats});
    EXPECT_TRUE(std::isnan(element(stats, 0, stat_exp_sum)));
    const Tensor amax = backend->zeros(DType::f32, {1});
    backend->run(Quantize{x, {}, backend->empty(DType::e4m3, x.shape()), amax});
    EXPECT_EQ(element(amax, 0), INFINITY);
  }
  const Tensor large = backend->empty(DType::f16, {8, 8});
  const Tensor product = backend->empty_like(large);
  backend->run(Fill{large, 300});
  backend->run(Matmul{large, large, product});
  EXPECT_EQ(element(product, 0), INFINITY);
}

/// Causal self-attention of two heads of 16 over segments of these lengths.
struct AttentionRig {
  AttentionRig(Backend& on, const std::vector<int32_t>& lengths, double dropout = 0) : backend(on) {
    std::vector<int32_t> offsets{0};
    for (const int32_t length : lengths) offsets.push_back(offsets.back() + length);
    std::vector<int64_t> token_keys(offsets.back());
    std::iota(token_keys.begin(), token_keys.end(), 0);
    const auto matrix = [&](int seed) {
      return random(on, DType::bf16, {offsets.back(), 32}, seed);
    };
    const Tensor uploaded = on.upload(Tensor::borrow(std::span(offsets)));
    op = {.query = matrix(1),
          .key = matrix(2),
          .value = matrix(3),
          .query_offsets = uploaded,
          .key_offsets = uploaded,
          .head_size = 16,
          .dropout = {dropout, RandomKey{5}, on.upload(Tensor::borrow(std::span(token_keys)))},
          .out = matrix(4),
          .log_sum = on.empty(DType::f32, {2, offsets.back()})};
    grads = {matrix(5), matrix(6), matrix(7), matrix(8)};
  }

  /// The bytes of the output and of the keys' gradient.
  std::string run() const {
    backend.run(op);
    backend.run(AttentionBackward{op, grads});
    std::string bytes;
    for (const Tensor& result : {op.out, grads.key}) {
      bytes.append(reinterpret_cast<const char*>(result.address()), result.byte_count());
    }
    return bytes;
  }

  Backend& backend;
  Attention op;
  AttentionGrads grads;
};

TEST(FusedAttention, AFaultyPlanIsNamedAndReplaced) {
  const std::tuple<Fault, double, std::string_view> faults[] = {
      {Fault::cudnn_refuses, 0, "has no kernel for it (no engine)"},
      {Fault::cudnn_ignores_mask, 0, "wrong softmax"},
      {Fault::cudnn_makes_one_nan, 0, "wrong gradient of the keys"},
      {Fault::cudnn_makes_one_nan, 0.1, "wrong gradient of the scores"},
      {Fault::cudnn_drops_others_backward, 0.1, "wrong gradient of the values"}};
  for (const auto& [fault, dropout, complaint] : faults) {
    HostMachine composing{.has_cudnn = false};
    const std::string expected =
        AttentionRig(*make_host_backend(composing), {80, 33}, dropout).run();
    HostMachine machine{.fault = fault};
    EXPECT_TRUE(AttentionRig(*make_host_backend(machine), {80, 33}, dropout).run() == expected);
    EXPECT_TRUE(mentions(machine.log.warnings, {"2 heads of 16 in bf16", "slow", complaint}));
    EXPECT_EQ(machine.plans.size(), 1);
  }
  HostMachine machine{.fault = Fault::cudnn_ignores_mask};
  const auto strict = make_host_backend(machine, {.may_fall_back = false});
  EXPECT_TRUE(mentions(error_of([&] { AttentionRig(*strict, {80}).run(); }), {"wrong softmax"}));
}

TEST(FusedAttention, TheProbeCoversTheWindowAndTheScale) {
  for (const Fault fault : {Fault::none, Fault::cudnn_ignores_window, Fault::cudnn_ignores_scale}) {
    HostMachine machine{.fault = fault};
    const auto backend = make_host_backend(machine);
    AttentionRig rig(*backend, {80, 33});
    rig.op.window = 20;
    rig.op.scale = 0.5;
    rig.run();
    if (fault == Fault::none) {
      EXPECT_EQ(machine.log.warnings, "");
    } else {
      EXPECT_TRUE(mentions(machine.log.warnings, {"window of 20", "wrong softmax"}));
    }
  }
}

TEST(FusedAttention, ASoftCapIsComposedAndSaysSo) {
  HostMachine machine;
  const auto backend = make_host_backend(machine);
  AttentionRig rig(*backend, {80});
  rig.op.soft_cap = 50;
  rig.run();
  EXPECT_EQ(machine.fused_calls, 0);
  EXPECT_TRUE(mentions(machine.log.warnings, {"slow", "soft cap"}));
}

TEST(FusedAttention, ACurriculumSharesFewPlansAndWaitsOnlyForNewOnes) {
  HostMachine machine;
  const auto backend = make_host_backend(machine);
  for (int32_t length = 8; length <= 160; length += 8) {
    const AttentionRig rig(*backend, {length, length});
    const auto [plans, waits] = std::pair(machine.plans.size(), machine.waits);
    rig.run();
    EXPECT_EQ(machine.waits > waits, machine.plans.size() > plans) << length;
  }
  EXPECT_EQ(machine.plans.size(), 4);
  EXPECT_EQ(machine.log.warnings, "");
}

TEST(FusedAttention, DropoutRepeatsForOneBatchAndDiffersForOthers) {
  HostMachine machine;
  const auto backend = make_host_backend(machine, {.may_fall_back = false});
  AttentionRig rig(*backend, {40, 9}, 0.3);
  std::set<std::string> results{rig.run(), rig.run()};
  EXPECT_EQ(results.size(), 1);
  rig.op.first_head = 2;
  results.insert(rig.run());
  rig.op.dropout.key = RandomKey{6};
  results.insert(rig.run());
  *rig.op.dropout.token_keys.data<int64_t>() = 77;
  results.insert(rig.run());
  EXPECT_EQ(results.size(), 4);
}

TEST(FusedAttention, ManyUnevenSegmentsTakeSeveralCallsWhereTheWorkspaceIsPadded) {
  std::vector<int32_t> lengths(150, 2);
  lengths[70] = 129;
  HostMachine hopper;
  const std::string expected = AttentionRig(*make_host_backend(hopper), lengths).run();
  HostMachine ampere{.capability = 80};
  EXPECT_TRUE(AttentionRig(*make_host_backend(ampere), lengths).run() == expected);
  EXPECT_EQ(ampere.fused_calls, 3 * hopper.fused_calls);
  EXPECT_EQ(ampere.log.warnings + hopper.log.warnings, "");
}

TEST(Gpu, OutOfMemoryNamesTheSizesAndTheFlags) {
  HostMachine machine;
  const auto backend = make_host_backend(machine);
  const auto& gpu = dynamic_cast<Gpu&>(backend->async()->device());
  EXPECT_TRUE(mentions(
      error_of([&] { fail_out_of_memory(gpu, int64_t{3} << 30, 5 << 20); }),
      {"another 3.0 GiB", "holds 5.0 MiB", "--micro-batch-size", "--recompute-granularity"}));
}

}  // namespace
}  // namespace bevatron::cuda
