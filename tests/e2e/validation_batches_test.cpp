#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

std::vector<double> of_validations(const Metrics& metrics, const std::string& field) {
  return Metrics{.steps = metrics.validations}.column(field);
}

TEST(ValidationBatches, HoldTheSamplesThatTheirOwnSizeSays) {
  const Workspace work;
  const std::string run = "--train-iters 2 --eval-interval 1 --global-batch-size 4 ";
  const Metrics many = work.train("many", run + "--eval-iters 3");
  const std::string one = run + "--eval-iters 1 --eval-global-batch-size 12 ";
  expect_same_training(work.train("one", one + "--eval-micro-batch-size 6"), many, 1e-5);
  expect_same_training(work.train("ranks", one + "--eval-micro-batch-size 3 --nproc 2"), many,
                       1e-4);
  const Metrics few = work.train("few", run + "--eval-iters 1");
  EXPECT_NE(few.validations.at(0), many.validations.at(0));
  EXPECT_TRUE(mentions(work.failure(one + "--eval-micro-batch-size 5", 2),
                       {"12 samples", "--eval-micro-batch-size"}));
}

TEST(ValidationBatches, BeginAtTheStepThatIsNamed) {
  const Workspace work;
  const Metrics late =
      work.train("late", "--train-iters 4 --eval-interval 1 --start-eval-at-iter 3");
  const std::vector<double> steps = of_validations(late, "iteration");
  ASSERT_GE(steps.size(), 2U);
  EXPECT_EQ(steps[0], 3);
  EXPECT_EQ(steps[1], 4);
}

}  // namespace
}  // namespace bevatron::test
