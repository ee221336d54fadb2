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

}  // namespace

}  // namespace bevatron
