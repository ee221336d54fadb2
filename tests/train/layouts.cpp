#include "train/layouts.h"

#include <gtest/gtest.h>

#include "support/local_mesh.h"

namespace bevatron::test {
namespace {

void expect_same_side_results(const StepRecord& actual, const StepRecord& expected) {
  ASSERT_EQ(actual.side_losses.size(), expected.side_losses.size());
  for (size_t i = 0; i < expected.side_losses.size(); ++i) {
    const auto& [name, value] = expected.side_losses[i];
    EXPECT_NEAR(actual.side_losses[i].value, value, 1e-4 * value) << name;
  }
  const ExpertLoads loads = actual.expert_loads.value_or(ExpertLoads());
  const ExpertLoads expected_loads = expected.expert_loads.value_or(ExpertLoads());
  EXPECT_EQ(loads.by_layer, expected_loads.by_layer);
  EXPECT_EQ(loads.dropped, expected_loads.dropped);
}

}  // namespace

std::vector<RankResult> run(const TrainConfig& config, const BatchSource& source, int steps) {
  std::vector<RankResult> results(config.mesh.world_size());
  run_on_local_mesh(config.mesh, [&](Mesh& mesh) {
    Rig rig(config, mesh);
    RankResult& result = results[mesh.world->rank()];
    for (int step = 0; step < steps; ++step) result.steps.push_back(rig.step(source));
    result.valid_loss = rig.evaluate(source);
    result.weights = rig.values(StateKind::master);
    result.peak_bytes = rig.backend.memory_use().peak;
  });
  return results;
}

TrainConfig on_one_rank(TrainConfig config) {
  config.mesh = {};
  config.execution = {.dtype = config.execution.dtype};
  config.optimizer.sharding = OptimizerSharding::none;
  return config;
}

std::vector<RankResult> expect_same_as_one_rank(const TrainConfig& config,
                                                const BatchSource& source) {
  const RankResult expected = run(on_one_rank(config), source).front();
  std::vector<RankResult> ranks = run(config, source);
  for (const RankResult& rank : ranks) {
    for (size_t step = 0; step < expected.steps.size(); ++step) {
      EXPECT_NEAR(rank.steps[step].loss / expected.steps[step].loss, 1, 1e-4) << step;
      EXPECT_NEAR(rank.steps[step].grad_norm / expected.steps[step].grad_norm, 1, 1e-4) << step;
      expect_same_side_results(rank.steps[step], expected.steps[step]);
    }
    EXPECT_NEAR(rank.valid_loss / expected.valid_loss, 1, 1e-4);
    for (const auto& [name, values] : rank.weights) {
      for (size_t i = 0; i < values.size(); ++i) {
        if (values[i] == 0 || std::abs(values[i] - expected.weights.at(name)[i]) < 2e-4) continue;
        ADD_FAILURE() << name << " differs at " << i;
        break;
      }
    }
  }
  return ranks;
}

}  // namespace bevatron::test
