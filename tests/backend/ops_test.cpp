#include <gtest/gtest.h>
#include <set>

#include "backend/reference_backend.h"
#include "ops/trial.h"

namespace bevatron {
namespace {

class Census final : public OpRunner {
 public:
  Tensor empty(DType dtype, Shape shape) override { return memory_.empty(dtype, shape); }
  Tensor upload(const Tensor& host) override { return memory_.upload(host); }
  void run_any(AnyOp op) override { seen.insert(op.index()); }

  std::set<size_t> seen;

 private:
  ReferenceBackend memory_;
};

TEST(Ops, SomeCheckRunsEach) {
  Census census;
  for (const Check& check : all_checks()) {
    Trial trial(census, DType::f32);
    check.run(trial);
  }
  EXPECT_EQ(census.seen.size(), std::variant_size_v<AnyOp>);
}

TEST(Ops, AttentionCostsOnlyWhatIsInsideItsWindow) {
  const auto cost = [](int32_t queries, int32_t keys, int64_t window) {
    const std::array<int32_t, 4> offsets{0, queries, 0, keys};
    const Tensor lists = Tensor::borrow(std::span<const int32_t>(offsets));
    const Tensor query(nullptr, nullptr, DType::f32, {queries, 1});
    const Tensor key(nullptr, nullptr, DType::f32, {keys, 1});
    return Attention{.query = query,
                     .key = key,
                     .value = key,
                     .query_offsets = lists.slice_rows(0, 2),
                     .key_offsets = lists.slice_rows(2, 2),
                     .head_size = 1,
                     .out = query,
                     .window = window}
        .cost();
  };
  EXPECT_EQ(cost(8192, 8192, 512).flops, 4 * (8192 * 512 - 512 * 512 / 2));
  EXPECT_EQ(cost(100, 100, 512).flops, cost(100, 100, 0).flops);
  EXPECT_EQ(cost(1, 8192, 512).flops, 4 * 512);
  EXPECT_EQ(cost(1, 8192, 512).bytes, cost(1, 600, 512).bytes);
}

}  // namespace

}  // namespace bevatron
