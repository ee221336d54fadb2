#include <gtest/gtest.h>

#include <cmath>
#include <set>

#include "backend/cpu/cpu_backend.h"
#include "backend/deferred/deferred_backend.h"
#include "backend/download.h"
#include "support/messages.h"

namespace bevatron::test {
namespace {

std::unique_ptr<AsyncBackend> make_deferred(uint64_t seed = 0) {
  return deferred::make_backend(std::make_unique<cpu::CpuBackend>(1),
                                {std::make_shared<deferred::Scheduler>(seed)});
}

int64_t synchronisations(const AsyncBackend& backend) {
  return dynamic_cast<deferred::DeferredDevice&>(backend.device()).synchronisations();
}

TEST(Deferred, TheHostCannotReadTheDevice) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto backend = make_deferred();
  const Tensor tensor = backend->zeros(DType::f32, {4});
  EXPECT_DEATH(std::exit(static_cast<int>(*tensor.data<float>())), "");
}

TEST(Deferred, AnOpRefusesHostMemory) {
  const auto backend = make_deferred();
  EXPECT_TRUE(mentions(error_of([&] { backend->run(Fill{Tensor::on_host(DType::f32, {4}), 1}); }),
                       {"host memory"}));
}

/// What another stream reads of a tensor of 7s, over many orders. Poison counts as -1.
std::set<float> seen_by_another_stream(bool waits_for_fill, bool is_waited_for) {
  std::set<float> seen;
  for (uint64_t seed = 0; seed < 24; ++seed) {
    const auto backend = make_deferred(seed);
    Stream& compute = backend->device().compute();
    const auto other = backend->device().make_stream();
    const Tensor host = Tensor::on_host(DType::f32, {1});
    for (int round = 0; round < 8; ++round) {
      Tensor tensor = backend->empty(DType::f32, {1});
      backend->run(Fill{tensor, 7});
      if (waits_for_fill) other->wait(*compute.record());
      other->copy(tensor, host);
      if (is_waited_for) compute.wait(*other->record());
      tensor = {};
      other->record()->wait();
      seen.insert(std::isnan(*host.data<float>()) ? -1 : *host.data<float>());
    }
  }
  return seen;
}

TEST(Deferred, ShowsAMissingWaitAndAnEarlyRelease) {
  EXPECT_EQ(seen_by_another_stream(true, true), std::set{7.0F});
  EXPECT_TRUE(seen_by_another_stream(false, true).contains(-1));
  EXPECT_TRUE(seen_by_another_stream(true, false).contains(-1));
}

TEST(AsyncBackend, UploadsNeitherWaitNorMeetTheirPredecessors) {
  const auto backend = make_deferred();
  constexpr int kCount = 3000;
  const Tensor all = backend->empty(DType::f32, {kCount});
  for (int i = 0; i < kCount; ++i) {
    auto value = static_cast<float>(i);
    backend->run(Copy{backend->upload(Tensor::borrow(std::span(&value, 1))), all.slice_rows(i, 1)});
  }
  EXPECT_EQ(synchronisations(*backend), 0);
  const Tensor host = backend->to_host(all);
  for (int i = 0; i < kCount; ++i) ASSERT_EQ(*host.data<float>(i), i);
}

TEST(AsyncBackend, KnowsUploadedIndicesWithoutWaiting) {
  const auto backend = make_deferred();
  std::vector<int32_t> ids{5, 6, 7, 8};
  const Tensor uploaded = backend->upload(Tensor::borrow(std::span(ids)));
  EXPECT_EQ(*backend->uploaded_values(uploaded.slice_rows(2, 2)).data<int32_t>(1), 8);
  EXPECT_EQ(synchronisations(*backend), 0);
  EXPECT_EQ(*backend->uploaded_values(backend->zeros(DType::i32, {3})).data<int32_t>(2), 0);
  EXPECT_EQ(synchronisations(*backend), 1);
}

TEST(AsyncBackend, ADownloadDoesNotWaitForLaterOps) {
  const auto backend = make_deferred();
  const Tensor tensor = backend->empty(DType::f32, {1});
  backend->run(Fill{tensor, 3});
  Download download(*backend, tensor);
  auto& device = dynamic_cast<deferred::DeferredDevice&>(backend->device());
  bool released = false;
  device.compute().submit({.ready = [&] { return released; }});
  EXPECT_EQ(*download.wait().data<float>(), 3);
  device.scheduler().intervene([&] { released = true; });
  backend->synchronize();
}

}  // namespace
}  // namespace bevatron::test
