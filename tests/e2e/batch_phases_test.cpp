// Batch sizes that change along a run, and the checkpoints that it retains.

#include <fmt/format.h>

#include <set>

#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

// With samples of 24 tokens, the later phases begin at samples 5 and 14.
constexpr std::string_view kPhases =
    "--step-batch-size-schedule '0.336K:8,0:2 130:4' --lr-warmup-iters 4 --lr-decay-iters 7";

TEST(BatchPhases, StepsAndRatesFollowTheScheduleThroughAResumeOnMoreRanks) {
  const Workspace work;
  const Metrics whole = work.train("whole", kPhases);
  EXPECT_EQ(whole.column("batch_size"), (std::vector<double>{2, 2, 2, 4, 4, 8, 8, 8}));
  // The rate is linear in samples. Step 4 ends at sample 10, and step 7 at sample 30.
  const std::vector<double> shares{0, 0.2, 0.4, 0.6, 1, 0.8, 0.4, 0};
  for (size_t step = 0; step < shares.size(); ++step)
    EXPECT_NEAR(whole.column("lr")[step], 0.003 * shares[step], 1e-9) << step;

  const std::string saving = fmt::format("{} --save out --save-interval 3 --load out", kPhases);
  EXPECT_TRUE(mentions(work.failure(saving + " --nproc 4", 2), {"a batch of 2", "one of 4"}));
  work.train("parts", saving + " --exit-interval 3");
  expect_same_training(work.train("parts", saving + " --nproc 4"), whole, 1e-4);
}

TEST(BatchPhases, ARunInSamplesEndsAsMegatronsDoesAndPlansItsLargestStep) {
  const Workspace work;
  const std::string flags =
      "--mock-data --vocab-size 64 --num-layers 1 --hidden-size 8 --num-attention-heads 2 --lr 1 "
      "--seq-length 10 --max-position-embeddings 10 --micro-batch-size 1 --train-samples 9 "
      "--step-batch-size-schedule 0:1 30:4";
  work.succeed("bevatron train --eval-iters 0 --metrics-file run.jsonl " + flags);
  EXPECT_EQ(work.metrics("run").column("consumed_samples"), (std::vector<double>{1, 2, 3, 7, 11}));
  EXPECT_TRUE(mentions(work.succeed("bevatron plan " + flags).out,
                       {"4 samples of 10 tokens", "the first step has 1"}));
}

TEST(BatchPhases, FaultsAreNamed) {
  const Workspace work;
  const std::pair<const char*, const char*> faults[] = {
      {"8", "TOKENS:BATCH"},      {"0:8 1X:8", "1X:8"},
      {"0:0", "from 1"},          {"1K:8", "0:BATCH"},
      {"0:8 9:8", "two entries"}, {"0:4", "not the largest"},
      {"0:8 nan:8", "nan:8"},     {"0:8 --decrease-batch-size-if-needed", "--decrease-batch"}};
  for (const auto& [schedule, message] : faults) {
    EXPECT_TRUE(mentions(work.failure(fmt::format("--step-batch-size-schedule {}", schedule), 2),
                         {"--step-batch-size-schedule", message}));
  }
}

TEST(BatchPhases, ADecreasedBatchKeepsTheRatesOfTheOneAskedFor) {
  const Workspace work;
  const Metrics run =
      work.train("run", "--micro-batch-size 3 --decrease-batch-size-if-needed --train-iters 2");
  EXPECT_EQ(run.column("batch_size"), (std::vector<double>{6, 6}));
  EXPECT_NEAR(run.column("lr")[1], 0.003 * (1 - 6.0 / 16), 1e-9);
}

std::string saved_iterations(const Path& folder) {
  std::set<int> found;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (name.starts_with("iter_")) found.insert(std::stoi(name.substr(5)));
  }
  return fmt::format("{}", fmt::join(found, " "));
}

TEST(Retention, KeepsMultiplesTheNewestAndWhatWasSavedToStay) {
  const Workspace work;
  const std::string saving =
      "--save out --load out --save-interval 1 --eval-iters 0 --num-layers 1";
  const std::string retaining = saving + " --save-retain-interval 3";
  work.train("run", saving + " --exit-interval 2");
  work.train("run", retaining + " --exit-interval 5 --async-save");
  EXPECT_EQ(saved_iterations(work / "out"), "1 2 3 5");
  work.train("run", retaining + " --exit-interval 7 --nproc 2");
  EXPECT_EQ(saved_iterations(work / "out"), "1 2 3 6 7");
  // Checkpoint 7 is the last with the optimizer's state.
  work.train("run", retaining + " --no-save-optim");
  EXPECT_EQ(saved_iterations(work / "out"), "1 2 3 6 7 8");

  work.train("other", retaining + " --save more --load more --keep-last-checkpoints 2");
  EXPECT_EQ(saved_iterations(work / "more"), "3 6 7 8");
  EXPECT_TRUE(mentions(work.failure(retaining + " --save-interval 2", 2), {"not a multiple"}));
}

TEST(Retention, AFailedSaveDeletesNothing) {
  const Workspace work;
  const std::string flags = "--save out --load out --save-interval 1 --save-retain-interval 100";
  work.train("run", flags + " --exit-interval 2");
  const auto before = work.snapshot("out/iter_0000002");
  EXPECT_NE(work.run("ulimit -f 100; " + Workspace::command("lost", flags)).status, 0);
  EXPECT_EQ(saved_iterations(work / "out"), "2");
  EXPECT_EQ(work.snapshot("out/iter_0000002"), before);
}

}  // namespace
}  // namespace bevatron::test
