// Laid-out pipelines and the recipes of fp8, through checkpoints.

#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

TEST(LaidOutStages, ARunMovesThroughEmptyStagesAndKeepsItsCourse) {
  const Workspace work;
  const std::string model = fmt::format("{} --mtp-num-layers 1 --train-iters 6 ", kLlama);
  const Metrics expected = work.train("alone", model);
  const std::string saved = model + "--save run --load run --save-interval 9 ";
  // The second rank holds nothing at all.
  work.train("moved", saved +
                          "--exit-interval 2 --nproc 4 --pipeline-model-parallel-size 4 "
                          "--pipeline-model-parallel-layout 'E||t*3|||,|tm|L' "
                          "--microbatch-group-size-per-virtual-pipeline-stage 5");
  work.train("moved",
             saved +
                 "--exit-interval 2 --nproc 6 --pipeline-model-parallel-size 3 --use-megatron-fsdp "
                 "--pipeline-model-parallel-layout 'Etttt||mL'");
  const Metrics moved = work.train(
      "moved", saved + "--nproc 3 --pipeline-model-parallel-size 3 --standalone-embedding-stage");
  expect_same_training(moved, expected, 1e-4);
}

TEST(Fp8Runs, ResumeToTheBitWithExpertsAndAnEmptyStage) {
  for (const char* recipe : {"delayed", "tensorwise", "blockwise"}) {
    const Workspace work;
    const std::string flags = fmt::format(
        "--bf16 --fp8-format hybrid --fp8-recipe {} --first-last-layers-bf16 --fp8-param-gather "
        "--num-experts 4 --train-iters 4 --global-batch-size 4 --nproc 2 "
        "--pipeline-model-parallel-size 2 --pipeline-model-parallel-layout 'Et|ttt||L' ",
        recipe);
    const std::string saved = flags + "--save run --load run --save-interval 9 ";
    work.train("resumed", saved + "--exit-interval 2");
    expect_same_training(work.train("resumed", saved), work.train("whole", flags), 0);
  }
}

}  // namespace
}  // namespace bevatron::test
