#include "train/memory_check.h"

#include <gtest/gtest.h>

#include "backend/deferred/deferred_backend.h"
#include "backend/deferred/scheduler.h"
#include "support/messages.h"
#include "train/rehearsal.h"
#include "train/rig.h"

namespace bevatron::test {
namespace {

TEST(SpareMemory, KeepingCheapValuesTakesMemoryAndChangesNoBit) {
  TrainConfig narrow = small_gpt();
  narrow.execution.dtype = DType::bf16;
  TrainConfig fp8 = narrow;
  fp8.execution.fp8.emplace();
  fp8.schedule.seq_length = 8;  // Its operands are then cast with their transposes.
  for (TrainConfig config : {small_gpt(), small_llama(), narrow, fp8}) {
    config.model.hidden_dropout = 0.1;
    const auto weights_and_peak = [&](bool keep) {
      config.execution.keep_cheap_values = keep;
      Mesh mesh;
      Rig rig(config, mesh);
      for (int step = 0; step < 3; ++step) rig.step(TextSource(config));
      const int64_t peak = rig.backend.memory_use().peak;
      return std::pair(rig.values(StateKind::master), peak);
    };
    const auto [replayed, less] = weights_and_peak(false);
    const auto [kept, more] = weights_and_peak(true);
    EXPECT_TRUE(kept == replayed);
    EXPECT_GT(more, less);
  }
}

TEST(MemoryCheck, AnAssumedImbalanceWarnsButNeverRefuses) {
  TrainConfig config = small_llama();
  config.model.expert_layers = LayerSet::every(config.model.layers, 1);
  config.model.mixture = {.experts = 8, .width = 512, .router = {.chosen = 4}};
  config.mesh = {.dp = 8, .experts = ExpertGrid{.ep = 8}};
  config.schedule.micro_batch = 64;
  config.schedule.global_batch = 8 * config.schedule.micro_batch;
  const auto peak_at = [&](double imbalance) {
    config.execution.assumed_imbalance = imbalance;
    return Rehearsal(config, {}, {}).run_pipeline(0).front().memory.peak();
  };
  const int64_t even = peak_at(1);
  ASSERT_GT(peak_at(8), 4 * even);

  cpu::CpuBackend backend(1);
  const auto warnings_with = [&](int64_t room) {
    RecordedLog recorded;
    record_pipeline(config.mesh, 0, [&](Mesh& mesh, Recorder&) {
      check_training_memory(config, backend, mesh,
                            static_cast<int>(backend.memory_available() / room), recorded.log());
    });
    return recorded.warnings;
  };
  EXPECT_TRUE(mentions(warnings_with(2 * even), {"nearly even", "8 times"}));
  EXPECT_TRUE(mentions(error_of([&] { warnings_with(even / 2); }),
                       {"not enough memory", "--micro-batch-size"}));
}

TEST(MemoryCheck, AdvisesOnlyWhatWouldHelp) {
  cpu::CpuBackend host(1);
  const auto device = deferred::make_backend(std::make_unique<cpu::CpuBackend>(1),
                                             {std::make_shared<deferred::Scheduler>(0)});
  TrainConfig config = small_llama();
  config.mesh = {.dp = 2};
  config.schedule.micro_batch = 1;
  // The room is between the two parts, so only the larger one is at fault.
  const auto advice_on = [&](Backend& backend) {
    const RankMemory memory = Rehearsal(config, {}, {}).run_pipeline(0).front().memory;
    const auto sharing = 2 * backend.memory_available() / memory.peak();
    return error_of([&] {
      record_pipeline(config.mesh, 0, [&](Mesh& mesh, Recorder&) {
        check_training_memory(config, backend, mesh, static_cast<int>(sharing), Log());
      });
    });
  };
  const auto lacks = [](const std::string& text, std::string_view flag) {
    return text.find(flag) == std::string::npos;
  };

  config.model.ffn_hidden = 1 << 16;
  EXPECT_TRUE(mentions(advice_on(*device), {"2 replicas with --use-megatron-fsdp", "cpu-offload"}));
  EXPECT_PRED2(lacks, advice_on(*device), "--seq-length");
  EXPECT_PRED2(lacks, advice_on(host), "offload");
  config.optimizer.sharding = OptimizerSharding::weights;
  config.model.layers = 32;
  EXPECT_PRED2(lacks, advice_on(*device), "fsdp");

  config.model.ffn_hidden = 64;
  config.model.max_positions = config.schedule.seq_length = 1 << 15;
  const std::string advice = advice_on(*device);
  EXPECT_TRUE(mentions(advice, {"--context-parallel-size", "--recompute-granularity full"}));
  EXPECT_PRED2(lacks, advice, "--micro-batch-size");
  EXPECT_PRED2(lacks, advice, "offload");

  config.model.max_positions = config.schedule.seq_length = 16;
  config.model.expert_layers = LayerSet::every(config.model.layers, 1);
  config.model.mixture = {.experts = 8, .width = 1 << 14, .router = {.chosen = 2}};
  config.mesh.experts = ExpertGrid();
  EXPECT_TRUE(mentions(advice_on(host), {"--expert-model-parallel-size"}));
}

TEST(SpareMemory, IsUsedOnlyOnADeviceWithRoomAndWithoutRecomputation) {
  cpu::CpuBackend host(1);
  const auto device = deferred::make_backend(std::make_unique<cpu::CpuBackend>(1),
                                             {std::make_shared<deferred::Scheduler>(0)});
  TrainConfig config = small_llama();
  const auto keeps = [&](Backend& backend, int sharing_ranks) {
    return with_spare_memory_used(config, backend, Mesh(), sharing_ranks, Log()).keep_cheap_values;
  };
  EXPECT_TRUE(keeps(*device, 1));
  EXPECT_FALSE(keeps(*device, 1 << 30));
  EXPECT_FALSE(keeps(host, 1));
  config.execution.recompute.mode = RecomputeMode::selective;
  EXPECT_FALSE(keeps(*device, 1));
}

}  // namespace
}  // namespace bevatron::test
