#include "train/run_schedule.h"

#include <gtest/gtest.h>

namespace bevatron {
namespace {

std::vector<StepSize> steps_of(const RunSchedule& schedule) {
  std::vector<StepSize> steps;
  for (Progress done; !schedule.finished(done); done = after_step(done, steps.back())) {
    steps.push_back(schedule.next_step(done));
  }
  return steps;
}

std::vector<int64_t> each(const RunSchedule& schedule, int64_t StepSize::* field) {
  std::vector<int64_t> values;
  for (const StepSize& step : steps_of(schedule)) values.push_back(step.*field);
  return values;
}

TEST(RunSchedule, RequestsSamplesAsMegatronDoes) {
  RunSchedule schedule{.global_batch = 8, .train_iters = 45, .eval_interval = 20, .eval_iters = 2};
  EXPECT_EQ(schedule.requested_samples(), (PerPart<int64_t>{360, 48, 16}));
  schedule.train_iters.reset();
  schedule.train_samples = 167;
  EXPECT_EQ(schedule.total_iterations(), 20);
  EXPECT_EQ(schedule.requested_samples(), (PerPart<int64_t>{167, 32, 16}));
}

TEST(RunSchedule, RampsTheBatchUp) {
  const RunSchedule schedule{.global_batch = 6, .rampup = {{2, 2, 12}}, .train_samples = 30};
  EXPECT_EQ(each(schedule, &StepSize::batch_size), (std::vector<int64_t>{2, 2, 2, 4, 4, 6, 6}));
}

TEST(RunSchedule, TotalIterationsIsWhereEveryRampedRunEnds) {
  for (const BatchRampup ramp : {BatchRampup{1, 1, 0},
                                 {1, 1, 7},
                                 {3, 3, 100},
                                 {2, 5, 333},
                                 {12, 4, 50},
                                 {4, 8, 1'000'000}}) {
    for (int64_t samples = 1; samples < 500; samples += 7) {
      const RunSchedule schedule{.global_batch = 12, .rampup = ramp, .train_samples = samples};
      ASSERT_EQ(schedule.total_iterations(), std::ssize(steps_of(schedule)))
          << samples << " samples, ramp over " << ramp.samples;
    }
  }
}

TEST(RunSchedule, CountsAHugeRampWithoutWalkingIt) {
  const RunSchedule schedule{
      .global_batch = 2, .rampup = {{1, 1, 400'000'000'000}}, .train_samples = 500'000'000'000};
  EXPECT_EQ(schedule.total_iterations(), 450'000'000'000);
}

TEST(RunSchedule, ARunInSamplesEndsThereAfterAResumeWithAnotherBatchSize) {
  const RunSchedule schedule{.global_batch = 10, .train_samples = 100};
  EXPECT_FALSE(schedule.finished({.iteration = 20, .samples = 40}));
  EXPECT_TRUE(schedule.finished({.iteration = 5, .samples = 100}));
}

TEST(RunSchedule, TheCurriculumIsCappedAndCountsTowardsTheTokenLimit) {
  const RunSchedule schedule{
      .global_batch = 2,
      .seq_length = 28,
      .curriculum = {{.min_length = 8, .max_length = 48, .total_iterations = 8, .length_step = 8}},
      .train_iters = 100,
      .train_tokens = 200};
  EXPECT_EQ(each(schedule, &StepSize::seq_length), (std::vector<int64_t>{8, 16, 16, 24, 28, 28}));
}

TEST(Curriculum, FollowsARoot) {
  const Curriculum root{
      .min_length = 10, .max_length = 110, .total_iterations = 100, .root_degree = 2};
  EXPECT_EQ(root.length_at(25), 60);
  EXPECT_EQ(root.length_at(100), 110);
  EXPECT_EQ(root.length_at(int64_t{1} << 60), 110);
}

TEST(Curriculum, StepsThroughDiscreteLengths) {
  const Curriculum discrete{.lengths = {4, 9, 20}, .last_iterations = {2, 5}};
  std::vector<int64_t> lengths;
  for (const int64_t iteration : {1, 2, 3, 5, 6, 99})
    lengths.push_back(discrete.length_at(iteration));
  EXPECT_EQ(lengths, (std::vector<int64_t>{4, 4, 9, 9, 20, 20}));
}

}  // namespace
}  // namespace bevatron
