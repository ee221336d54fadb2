// The recipes of fp8 on layouts. tests/oracles compares one rank with their formulas.

#include <gtest/gtest.h>

#include "support/local_mesh.h"
#include "train/layouts.h"

namespace bevatron::test {
namespace {

/// In fp32, so that sums in another order hardly ever move a value to another 8-bit neighbour.
TrainConfig small_in_fp8(Fp8Recipe recipe, bool experts) {
  TrainConfig config = small_llama();
  config.execution.fp8 = Fp8Config{.recipe = recipe};
  config.schedule = {.micro_batch = 2, .global_batch = 4, .seq_length = 8};
  if (!experts) return config;
  ModelSpec& model = config.model;
  model.kv_groups = model.heads;
  model.latent = LatentShape{7, 6, 4, 4, 10, true};
  model.expert_layers = LayerSet::every(model.layers, 2);
  model.mixture = {.experts = 4, .width = 12};
  model.mixture.shared_width = 10;
  return config;
}

TEST(Fp8Recipes, CurrentScalesGiveOneRanksStepOnEveryAxis) {
  for (const Fp8Recipe recipe : {Fp8Recipe::tensorwise, Fp8Recipe::blockwise, Fp8Recipe::mxfp8}) {
    for (const bool experts : {false, true}) {
      const TrainConfig alone = small_in_fp8(recipe, experts);
      const StepRecord expected = run(alone, TextSource(alone), 1)[0].steps[0];
      const StepRecord wide = run(on_one_rank(alone), TextSource(alone), 1)[0].steps[0];
      EXPECT_GT(std::abs(wide.grad_norm / expected.grad_norm - 1), 1e-3);

      for (const MeshShape& mesh : {MeshShape{.tp = 2}, MeshShape{.tp = 2, .cp = 2},
                                    MeshShape{.tp = 2, .pp = 2, .dp = 2}}) {
        SCOPED_TRACE(fmt::format("recipe {}, experts {}, {} ranks", static_cast<int>(recipe),
                                 experts, mesh.world_size()));
        TrainConfig config = alone;
        config.mesh = mesh;
        if (experts) config.mesh.experts = ExpertGrid{mesh.cp, 2 * mesh.dp};
        config.execution.sequence_parallel = experts || mesh.world_size() > 2;
        config.execution.overlap_tensor_parallel = mesh.cp > 1;
        if (mesh.dp > 1) config.optimizer.sharding = OptimizerSharding::weights;
        const StepRecord actual = run(config, TextSource(config), 1)[0].steps[0];
        EXPECT_NEAR(actual.loss / expected.loss, 1, 1e-5);
        EXPECT_NEAR(actual.grad_norm / expected.grad_norm, 1, 1e-4);
      }
    }
  }
}

TEST(Fp8Recipes, WideLayersAreCountedOverTheWholePipeline) {
  TrainConfig config = small_in_fp8(Fp8Recipe::delayed, false);
  config.model.layers = 4;
  config.execution.fp8->wide_first_layers = 2;
  config.execution.fp8->wide_last_layers = 1;
  config.mesh.pp = 4;
  run_on_local_mesh(config.mesh, [&](Mesh& mesh) {
    Rig rig(config, mesh);
    EXPECT_TRUE(std::isfinite(rig.step(TextSource(config)).loss));
    EXPECT_EQ(rig.model.fp8()->pieces().empty(), mesh.pp->rank() != 2);
  });
}

}  // namespace
}  // namespace bevatron::test
