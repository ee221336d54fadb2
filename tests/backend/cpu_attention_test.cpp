#include <gtest/gtest.h>

#include <cmath>
#include <cstring>

#include "backend/cpu/cpu_backend.h"
#include "backend/reference_backend.h"
#include "ops/trial.h"
#include "tensor/host.h"

namespace bevatron::cpu {
namespace {

struct AttentionCase {
  int64_t heads, groups, head_size;
  std::vector<double> offsets;
  int64_t window = 0;
  double dropout = 0;
  std::vector<double> key_offsets = offsets;
  bool causal = true;
};

/// The output and the three gradients.
std::array<Tensor, 4> attend_both_ways(Backend& backend, DType dtype, const AttentionCase& size) {
  Trial t(backend, dtype);
  const Shape queries{std::lround(size.offsets.back()), size.heads * size.head_size};
  const Shape keys{std::lround(size.key_offsets.back()), size.groups * size.head_size};
  const Attention op{.query = t.matrix(queries, 2),
                     .key = t.matrix(keys, 2),
                     .value = t.matrix(keys),
                     .query_offsets = t.list(DType::i32, size.offsets),
                     .key_offsets = t.list(DType::i32, size.key_offsets),
                     .head_size = size.head_size,
                     .causal = size.causal,
                     .dropout = t.dropout(size.dropout, queries.rows),
                     .out = backend.empty(dtype, queries),
                     .log_sum = backend.empty(DType::f32, {size.heads, queries.rows}),
                     .window = size.window};
  const AttentionGrads grads{t.matrix(queries), backend.empty(dtype, queries),
                             backend.empty(dtype, keys), backend.empty(dtype, keys)};
  t.run(op);
  t.run(AttentionBackward{op, grads});
  return {op.out, grads.query, grads.key, grads.value};
}

TEST(CpuAttention, HasTheSameBitsHoweverItsHeadsAreCut) {
  // One thread takes whole heads. With two, the first three cases need more than one wave.
  const AttentionCase cases[] = {{1, 1, 64, {0, 4400}},
                                 {3, 1, 264, {0, 300, 1500}, 400},
                                 {1, 1, 130, {0, 2600}, 0, 0, {0, 1500}, false},
                                 {4, 2, 48, {0, 5, 700, 701, 900}, 0, 0.1},
                                 {2, 1, 7, {0, 0, 200, 330}, 150, 0, {0, 300, 1300, 1600}}};
  for (const Kernels& kernels : {supported_kernels().front(), supported_kernels().back()}) {
    CpuBackend one(1, kernels);
    const DType dtype = kernels.product.takes_pairs ? DType::bf16 : DType::f32;
    for (const AttentionCase& size : cases) {
      const auto expected = attend_both_ways(one, dtype, size);
      for (const int threads : {2, 64}) {
        CpuBackend many(threads, kernels);
        many.poison_scratch();
        const auto actual = attend_both_ways(many, dtype, size);
        for (size_t i = 0; i < actual.size(); ++i) {
          EXPECT_EQ(std::memcmp(actual[i].address(), expected[i].address(), actual[i].byte_count()),
                    0)
              << kernels.target << ", " << threads << " threads, " << size.head_size << ", " << i;
        }
      }
    }
  }
}

TEST(CpuAttention, OneLongHeadGivesEachOfManyThreadsWork) {
  constexpr int kThreads = 16;
  CpuBackend backend(kThreads);
  std::vector<Burst> bursts;
  backend.log_bursts(&bursts);
  attend_both_ways(backend, DType::f32, {1, 1, 64, {0, 4096}});
  ASSERT_GE(bursts.size(), 4U);  // Forward; and the outputs' dots, the blocks and their sum.
  for (const Burst& burst : bursts) EXPECT_GE(std::ssize(burst.tasks), kThreads);
}

// The selftest bounds the worst element. This bounds the error as a whole, and any drift in it.
TEST(CpuAttention, RoundedWeightsCostLessThanALastPlaceAndHaveNoBias) {
  ReferenceBackend reference;
  for (const AttentionCase& size :
       {AttentionCase{2, 1, 64, {0, 200}}, {1, 1, 45, {0, 300}, 0, 0.1}}) {
    const auto exact = attend_both_ways(reference, DType::bf16, size);
    for (const Kernels& kernels : supported_kernels()) {
      CpuBackend backend(2, kernels);
      const auto actual = attend_both_ways(backend, DType::bf16, size);
      for (size_t i = 0; i < actual.size(); ++i) {
        double squares = 0;
        double error_squares = 0;
        double drift = 0;
        for (int64_t at = 0; at < exact[i].count(); ++at) {
          const double wanted = element(exact[i].flatten(), at);
          const double error = element(actual[i].flatten(), at) - wanted;
          squares += wanted * wanted;
          error_squares += error * error;
          drift += error * wanted;
        }
        SCOPED_TRACE(fmt::format("{}, {}, {}", kernels.target, size.head_size, i));
        EXPECT_LT(std::sqrt(error_squares / squares), last_place(DType::bf16) / 2);
        EXPECT_LT(std::abs(drift / squares), last_place(DType::bf16) / 16);
      }
    }
  }
}

}  // namespace
}  // namespace bevatron::cpu
