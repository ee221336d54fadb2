#include <gtest/gtest.h>

#include <map>

#include "backend/reference_backend.h"
#include "params/param_store.h"
#include "tensor/host.h"

namespace bevatron {
namespace {

using Elements = std::map<std::tuple<std::string, int64_t, int64_t>, double>;

/// Initialises a parameter shard by shard and collects its logical elements, each exactly once.
Elements initial_elements(const ParamSpec& spec, int tp, int dp) {
  ReferenceBackend backend;
  Elements found;
  for (int tp_rank = 0; tp_rank < tp; ++tp_rank) {
    ParamStore store(backend, {DType::f32, {.tp = tp, .dp = dp}, tp_rank});
    const Param& param = store.declare(spec);
    store.allocate();
    const Bucket& bucket = store.buckets().front();
    for (int64_t first = 0; first < bucket.size; first += bucket.size / dp) {
      for (const ParamRun& run : bucket.runs_within(first, bucket.size / dp)) {
        const auto pieces =
            param.pieces(bucket.weights.slice_rows(run.first, run.count), run.first);
        initialize(backend, spec, pieces, 7);
        for (const TensorPiece& piece : pieces) {
          for (int64_t i = 0; i < piece.values.count(); ++i) {
            const int64_t cols = piece.values.cols();
            EXPECT_TRUE(
                found
                    .emplace(std::tuple(piece.name, piece.row + i / cols, piece.col + i % cols),
                             element(piece.values, i / cols, i % cols))
                    .second);
          }
        }
      }
    }
  }
  return found;
}

TEST(Param, ShardsCoverTheLogicalTensorsOnceWithTheSameInitialValues) {
  const ParamSpec specs[] = {
      {{{"query", 24}, {"key", 6}, {"value", 6}}, 13, {1}, Split::rows},
      {{{"down", 5}}, 150, {1}, Split::cols},
      {{{"words", 35}}, 7, {1}, Split::rows, 32},
  };
  for (const ParamSpec& spec : specs) {
    const Elements whole = initial_elements(spec, 1, 1);
    int64_t count = 0;
    for (const Segment& segment : spec.segments) count += segment.rows * spec.cols;
    EXPECT_EQ(std::ssize(whole), count);
    for (const int tp : {2, 3}) {
      for (const int dp : {1, 2, 5}) EXPECT_TRUE(initial_elements(spec, tp, dp) == whole);
    }
  }
}

TEST(Param, AStepsFirstGradientOverwritesAndUnwrittenOnesBecomeZero) {
  ReferenceBackend backend;
  ParamStore store(backend, {});
  Param& param = store.declare({{{"bias", 3}}});
  store.allocate();
  const GradientSink first = param.gradient();
  EXPECT_FALSE(first.accumulate);
  backend.run(Fill{first.sum, 5});
  EXPECT_TRUE(param.gradient().accumulate);
  store.buckets().front().close_gradients();
  EXPECT_EQ(element(first.sum, 2), 5);
  store.buckets().front().close_gradients();
  EXPECT_EQ(element(first.sum, 2), 0);
}

}  // namespace
}  // namespace bevatron
