// What the ranks compute while their transfers are under way, read from a rehearsal's timeline.

#include <gtest/gtest.h>

#include "train/layouts.h"
#include "train/rehearsal.h"

namespace bevatron::test {
namespace {

constexpr int64_t kLayers = 6;

TrainConfig six_layers(const MeshShape& mesh, int64_t microbatches) {
  TrainConfig config = small_llama();
  config.model.layers = kLayers;
  config.model.hidden = 64;
  config.schedule = {
      .micro_batch = 1, .global_batch = mesh.dp * microbatches, .seq_length = 12, .train_iters = 1};
  config.mesh = mesh;
  config.optimizer.bucket_elements = 1;
  return config;
}

/// Only products take time.
Trace timeline_of(const TrainConfig& config) {
  return Rehearsal(config, {}, {.bytes = INFINITY}).run_pipeline(0).front().trace;
}

/// For each transfer of that name, in order: the FLOPs between its start and the wait for it.
std::vector<double> work_during(const Trace& trace, std::string_view what) {
  std::map<size_t, double> work;
  for (const Moment& moment : trace.moments) {
    if (moment.kind == Moment::Kind::mark || trace.transfers[moment.transfer].what != what)
      continue;
    work[moment.transfer] += moment.busy_seconds * (moment.kind == Moment::Kind::wait ? 1 : -1);
  }
  std::vector<double> in_order;
  in_order.reserve(work.size());
  for (const auto& [transfer, flops] : work) in_order.push_back(flops);
  return in_order;
}

int64_t exposed(const std::vector<double>& work) { return std::ranges::count(work, 0.0); }

// A rank's NCCL kernels start in the order of their launches, on whatever communicator.
TEST(Overlap, NoTensorParallelCollectiveQueuesBehindSeveralGradientSums) {
  const Trace trace = timeline_of(six_layers({.tp = 2, .dp = 2}, 1));
  int queued = 0;
  for (const Transfer& transfer : trace.transfers) {
    if (transfer.group == Group::tensor) {
      EXPECT_LE(std::exchange(queued, 0), 1);
    }
    if (transfer.group == Group::batch) ++queued;
  }
  const std::vector<double> work = work_during(trace, "the data-parallel gradient sum");
  EXPECT_EQ(work.size(), kLayers + 2);
  EXPECT_EQ(exposed(work), 2);  // The first layer's, and the embedding's.
}

TEST(Overlap, UpdatedWeightsAreGatheredDuringTheNextForwardPass) {
  TrainConfig config = six_layers({.dp = 2}, 1);
  config.optimizer.sharding = OptimizerSharding::state;
  const std::vector<double> work = work_during(timeline_of(config), "the gather of weights");
  EXPECT_EQ(work.size(), kLayers + 2);
  EXPECT_EQ(exposed(work), 2);  // No product comes before the embedding or the first layer.
}

TEST(Overlap, ShardedWeightsArriveWhileTheLayerBeforeThemRuns) {
  TrainConfig config = six_layers({.dp = 2}, 1);
  config.optimizer.sharding = OptimizerSharding::weights;
  const Trace trace = timeline_of(config);
  const std::vector<double> gathers = work_during(trace, "the gather of weights");
  // The last layer and the output stay from the forward pass to the backward pass.
  EXPECT_EQ(gathers.size(), (kLayers + 2) + kLayers);
  EXPECT_EQ(exposed(gathers), 2);
  EXPECT_EQ(exposed(work_during(trace, "the data-parallel gradient sum")), 2);
}

TEST(Overlap, Fp8MagnitudesTravelDuringTheNextPass) {
  TrainConfig config = six_layers({.dp = 2}, 2);
  config.execution.fp8.emplace();
  const std::vector<double> work = work_during(timeline_of(config), "the fp8 magnitudes");
  EXPECT_EQ(work.size(), 2 * 2 + 1);
  EXPECT_EQ(exposed(work), 2);  // Those of the last gradients and of the weights end the step.
}

TEST(Overlap, ForwardTensorParallelCollectivesRunBesideTheirProducts) {
  TrainConfig config = six_layers({.tp = 2}, 1);
  config.skip_training = true;
  config.execution.sequence_parallel = true;
  const auto hidden = [&](std::string_view what) {
    const std::vector<double> work = work_during(timeline_of(config), what);
    return std::ssize(work) - exposed(work);
  };
  EXPECT_EQ(hidden("the tensor-parallel gather"), 0);
  EXPECT_EQ(hidden("the tensor-parallel sum"), 0);
  config.execution.overlap_tensor_parallel = true;
  EXPECT_EQ(hidden("the tensor-parallel gather"), 2 * kLayers);
  EXPECT_EQ(hidden("the tensor-parallel sum"), 2 * kLayers * 3);  // All but the last of 4 pieces.
}

TEST(Overlap, TensorParallelPiecesMatchOneRank) {
  for (TrainConfig config : {small_gpt(), small_with_other_options()}) {
    config.model.hidden = 40;
    config.model.heads = config.model.kv_groups = 6;
    config.model.hidden_dropout = 0.1;
    config.execution.overlap_tensor_parallel = true;
    config.mesh.tp = 3;
    for (const bool sequence_parallel : {false, true}) {
      config.execution.sequence_parallel = sequence_parallel;
      expect_same_as_one_rank(config, TextSource(config));
    }
  }
}

}  // namespace
}  // namespace bevatron::test
