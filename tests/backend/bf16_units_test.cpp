#include <gtest/gtest.h>

#include <atomic>
#include <bit>
#include <cstring>
#include <set>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/onednn/tiled_product.h"
#include "backend/selftest.h"
#include "support/messages.h"
#include "tensor/host.h"

namespace bevatron::cpu::onednn {
namespace {

/// What a LoopLibrary does, and has been asked for.
struct LoopRules {
  bool takes_strides = true;
  int64_t max_depth = 1 << 20;
  bool ignores_bias = false;
  bool throws = false;
  std::vector<TileForm> asked;
  std::atomic<int> calls = 0;
};

/// TileForm's definition, for CPUs on which oneDNN has no bf16. As there, the order of a sum may
/// depend on all of the form.
class LoopTile final : public Primitive, public Multiplier {
 public:
  LoopTile(const TileForm& form, LoopRules& rules) : form_(form), rules_(rules) {}

  int64_t scratch_bytes() const override { return 0; }
  std::unique_ptr<Multiplier> multiplier(void* /*scratch*/) const override {
    return std::make_unique<LoopTile>(form_, rules_);
  }

  void multiply(const void* a, const void* b, const float* bias, void* out) override {
    if (rules_.throws) throw std::runtime_error("out of memory");
    ++rules_.calls;
    const auto* left = static_cast<const uint16_t*>(a);
    const auto* pairs = static_cast<const uint16_t*>(b);
    std::vector<float> right(form_.depth * kTileCols);
    for (int64_t i = 0; i < std::ssize(right); ++i) {
      right[i] =
          widened(pairs[i / kTileCols / 2 * 2 * kTileCols + i % kTileCols * 2 + i / kTileCols % 2]);
    }
    const Tensor result(nullptr, out, form_.bf16_out ? DType::bf16 : DType::f32,
                        {form_.rows, form_.out_stride});
    for (int64_t row = 0; row < form_.rows; ++row) {
      float sums[kTileCols] = {};
      for (int64_t step = 0; step < form_.depth; ++step) {
        const int64_t k = (step + form_.rows / kTileUnit + form_.out_stride) % form_.depth;
        const float factor = widened(left[row * form_.depth + k]);
        const float* others = &right[k * kTileCols];
        for (int64_t col = 0; col < kTileCols; ++col) sums[col] += factor * others[col];
      }
      for (int64_t col = 0; col < kTileCols; ++col) {
        if (form_.has_bias && !rules_.ignores_bias) sums[col] += bias[col];
        set_element(result, row, col,
                    sums[col] + (form_.accumulates ? element(result, row, col) : 0));
      }
    }
  }

 private:
  static float widened(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

  TileForm form_;
  LoopRules& rules_;
};

class LoopLibrary final : public Library {
 public:
  explicit LoopLibrary(LoopRules& rules) : rules_(rules) {}

  std::unique_ptr<Primitive> generate(const TileForm& form) override {
    rules_.asked.push_back(form);
    if (form.depth > rules_.max_depth || (!rules_.takes_strides && form.out_stride != kTileCols)) {
      return nullptr;
    }
    return std::make_unique<LoopTile>(form, rules_);
  }

 private:
  LoopRules& rules_;
};

/// One slice and several, whole tiles and padded ones, more than one part each way, and groups.
void check_tiled_products(Trial& t) {
  for (const auto [m, n, k] : std::initializer_list<std::array<int64_t, 3>>{
           {64, 128, 64}, {17, 16, 19}, {130, 66, 1025}, {1030, 70, 31}, {32, 1030, 33}}) {
    const Tensor rows = t.dense(t.dtype, {m, k}, -1, 1);
    t.run(Matmul{rows, t.matrix({n, k}), t.matrix({m, n}), false, true, t.vector(n),
                 t.matrix({m, n})});
    t.run(Matmul{t.matrix({m, k}), t.matrix({k, n}), t.matrix({m, n})});
    const Tensor sums = t.matrix(DType::f32, {m, n});
    t.run(Matmul{t.matrix({k, m}), t.matrix({k, n}), sums, true, false, {}, sums});
  }
  const Tensor offsets = t.list(DType::i32, {0, 33, 33, 36, 100});
  const Tensor ids = t.dense(DType::i32, {100}, 0, 9);
  const Tensor x = t.matrix({9, 32});
  t.run(
      GroupedMatmul{{x, t.matrix({4 * 70, 32}), t.matrix({100, 70}), false, true, t.vector(4 * 70)},
                    offsets,
                    ids});
  t.run(GroupedMatmul{
      {t.matrix({9, 70}), x, t.matrix(DType::f32, {4 * 70, 32}), true}, offsets, ids, ids});
}

void expect_right_products(const std::vector<Backend*>& backends, std::vector<Check> checks = {}) {
  checks.push_back({"tiled products", check_tiled_products});
  for (const selftest::Result& result : selftest::compare_with_reference(backends, checks)) {
    EXPECT_TRUE(result.passed()) << result.op << ", " << name_of(result.dtype) << ": "
                                 << result.detail;
  }
}

void expect_same_products(Backend& one, Backend& other, DType dtype) {
  Trial first(one, dtype);
  Trial second(other, dtype);
  check_tiled_products(first);
  check_tiled_products(second);
  for (size_t i = 0; i < first.frames().size(); ++i) {
    const auto bytes = first.frames()[i].bytes();
    EXPECT_EQ(std::memcmp(bytes.data(), second.frames()[i].address(), bytes.size()), 0) << i;
  }
}

/// Only its shapes may be used.
GroupedMatmul product_of_shape(int64_t m, int64_t n, int64_t k) {
  const auto shaped = [](Shape shape) { return Tensor(nullptr, nullptr, DType::bf16, shape); };
  return {{shaped({m, k}), shaped({k, n}), shaped({m, n})}};
}

TEST(Bf16Units, PairsAreRightInPlaceAndInScratchAndWhereSomeFormsAreDeclined) {
  std::array<LoopRules, 3> rules{{{}, {.takes_strides = false}, {.max_depth = 64}}};
  std::array<CpuBackend, 3> backends{CpuBackend(2), CpuBackend(2), CpuBackend(2)};
  std::vector<Backend*> all;
  for (size_t i = 0; i < rules.size(); ++i) {
    backends[i].use_bf16_units(DType::bf16, std::make_unique<LoopLibrary>(rules[i]));
    all.push_back(&backends[i]);
  }
  expect_right_products(all);
  EXPECT_EQ(rules[1].calls, rules[0].calls);
  EXPECT_LT(rules[2].calls, rules[0].calls);
  EXPECT_TRUE(std::ranges::any_of(rules[0].asked, [](const TileForm& form) {
    return form.has_bias && form.accumulates && form.bf16_out && form.out_stride > kTileCols;
  }));
}

TEST(Bf16Units, TheThreadsChangeNoBit) {
  LoopRules rules;
  CpuBackend one(1);
  CpuBackend seven(7);
  one.use_bf16_units(DType::bf16, std::make_unique<LoopLibrary>(rules));
  seven.use_bf16_units(DType::bf16, std::make_unique<LoopLibrary>(rules));
  expect_same_products(one, seven, DType::bf16);
}

TEST(Bf16Units, ALibraryThatDeclinesErrsOrFailsIsNamed) {
  CpuBackend backend(2);
  const auto error_with = [&](LoopRules&& rules) {
    return test::error_of(
        [&] { backend.use_bf16_units(DType::bf16, std::make_unique<LoopLibrary>(rules)); });
  };
  EXPECT_TRUE(test::mentions(error_with({.max_depth = 0}), {"oneDNN", "no fast bf16"}));
  EXPECT_TRUE(test::mentions(error_with({.ignores_bias = true}), {"oneDNN", "wrong"}));
  EXPECT_TRUE(test::mentions(error_with({.throws = true}), {"oneDNN", "out of memory"}));
  EXPECT_EQ(backend.description().find("oneDNN"), std::string::npos);
}

TEST(Bf16Units, ThousandsOfTokenCountsNeedFewPrimitivesEachMadeOnce) {
  LoopRules rules;
  PrimitiveCache cache(std::make_unique<LoopLibrary>(rules));
  for (int64_t tokens = 16; tokens < 5000; ++tokens) {
    for (const GroupedMatmul& product :
         {product_of_shape(tokens, 768, 3072), product_of_shape(3072, 768, tokens)}) {
      EXPECT_TRUE(TiledProduct(product, 1, cache).is_supported());
    }
  }
  EXPECT_LT(rules.asked.size(), 100);
  EXPECT_EQ(std::set(rules.asked.begin(), rules.asked.end()).size(), rules.asked.size());
}

TEST(Bf16Units, AFullCacheDropsWhatWasUsedLongestAgo) {
  LoopRules rules;
  PrimitiveCache cache(std::make_unique<LoopLibrary>(rules), 2);
  for (const int64_t rows : {32, 64, 32, 96, 32, 64}) cache.get({.rows = rows});
  EXPECT_EQ(rules.asked,
            (std::vector<TileForm>{{.rows = 32}, {.rows = 64}, {.rows = 96}, {.rows = 64}}));
}

TEST(Bf16Units, ASmallModelsProductsKeep64CoresBusy) {
  LoopRules rules;
  PrimitiveCache cache(std::make_unique<LoopLibrary>(rules));
  for (const GroupedMatmul& product :
       {product_of_shape(2048, 768, 768), product_of_shape(768, 768, 2048),
        product_of_shape(2048, 3072, 768), product_of_shape(2304, 768, 2048),
        product_of_shape(1000, 1100, 5000)}) {
    const auto parts = TiledProduct(product, 1, cache).parts(64);
    int64_t largest = 0;
    for (const auto [rows, cols] : parts) largest = std::max(largest, rows.count * cols.count);
    EXPECT_GE(product.all.out.count() / (ceil_div(std::ssize(parts), 64) * largest), 40);
  }
}

#if defined(__x86_64__)
TEST(Bf16Units, OneDnnIsRightOnAnyThreadCount) {
  for (const DType operands : {DType::f32, DType::bf16}) {
    if (operands == DType::bf16 && !__builtin_cpu_supports("avx512bf16")) continue;
    CpuBackend one(1);
    CpuBackend five(5);
    one.use_bf16_units(operands);
    five.use_bf16_units(operands);
    expect_right_products({&five}, {Matmul::check(), GroupedMatmul::check()});
    expect_same_products(one, five, operands);
  }
}

TEST(Bf16Units, WithoutTheUnitsOneDnnIsDeclined) {
  // With AVX-512 alone it offers its slow reference, and with less it has nothing.
  if (__builtin_cpu_supports("avx512bf16") || __builtin_cpu_supports("avxvnni")) GTEST_SKIP();
  EXPECT_TRUE(test::mentions(test::error_of([] { CpuBackend(1).use_bf16_units(); }),
                             {"oneDNN", "no fast bf16"}));
}
#endif

}  // namespace
}  // namespace bevatron::cpu::onednn
