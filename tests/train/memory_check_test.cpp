#include "train/memory_check.h"

#include <gtest/gtest.h>

#include "backend/deferred/deferred_backend.h"
#include "backend/deferred/scheduler.h"
#include "train/rig.h"

namespace bevatron::test {
namespace {

TEST(SpareMemory, KeepingCheapValuesTakesMemoryAndChangesNoBit) {
  for (TrainConfig config : {small_gpt(), small_llama()}) {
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
