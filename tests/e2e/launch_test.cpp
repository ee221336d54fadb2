#include <gtest/gtest.h>

#include <csignal>
#include <deque>
#include <sstream>

#include "comm/processes.h"
#include "comm/reserved_port.h"
#include "support/messages.h"

namespace bevatron {
namespace {

using test::mentions;
using test::occurrences;
using test::Outcome;
using test::Process;

constexpr int kSteps = 4;
constexpr int kEndless = 1'000'000;

std::string train(std::string_view flags, int steps = kSteps) {
  return fmt::format(
      "bevatron train --mock-data --tokenizer-type NullTokenizer --vocab-size 100 --num-layers 2 "
      "--hidden-size 32 --num-attention-heads 4 --seq-length 16 --max-position-embeddings 16 "
      "--micro-batch-size 2 --global-batch-size 4 --lr 0.01 --eval-iters 0 --log-interval 1 "
      "--threads 1 --train-iters {} --metrics-file metrics.jsonl {}",
      steps, flags);
}

std::vector<double> losses_in(const test::TempFolder& folder) {
  constexpr std::string_view kKey = "\"loss\":";
  std::vector<double> losses;
  std::istringstream lines(test::contents_of(folder / "metrics.jsonl"));
  for (std::string line; std::getline(lines, line);) {
    if (const size_t at = line.find(kKey); at != std::string::npos) {
      losses.push_back(std::stod(line.substr(at + kKey.size())));
    }
  }
  return losses;
}

class Launch : public ::testing::Test {
 protected:
  Process& start(const std::string& command) {
    return processes_.emplace_back(command, folder_.path());
  }

  /// One of two ranks, placed by the plain variables.
  Process& start_rank(int rank, std::string_view flags, int steps = kSteps) {
    return start(fmt::format("RANK={} WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={} exec {}",
                             rank, port(), train(flags, steps)));
  }

  /// Every process that was started succeeds, and together they train as one rank does.
  void expect_one_ranks_losses() {
    for (Process& process : processes_) {
      const Outcome outcome = process.finish();
      ASSERT_EQ(outcome.status, 0) << outcome.out << outcome.err;
    }
    const test::TempFolder alone;
    ASSERT_EQ(test::run(train(""), alone.path()).status, 0);
    const std::vector<double> expected = losses_in(alone);
    const std::vector<double> losses = losses_in(folder_);
    ASSERT_EQ(expected.size(), kSteps);
    ASSERT_EQ(losses.size(), kSteps);
    for (int step = 0; step < kSteps; ++step) {
      EXPECT_NEAR(losses[step], expected[step], 1e-4 * expected[step]);
    }
  }

  bool has_trained_a_step() const {
    return Process("until grep -qs loss metrics.jsonl; do sleep 0.02; done", folder_.path())
               .finish(60)
               .status == 0;
  }

  int port() const { return port_.number(); }
  const test::TempFolder& folder() const { return folder_; }

 private:
  test::TempFolder folder_;
  test::ReservedPort port_;
  std::deque<Process> processes_;
};

TEST_F(Launch, WithNproc) {
  start(train("--nproc 2"));
  expect_one_ranks_losses();
}

// Tensor parallelism cannot run on one rank, so the tests that ask for it show that the ranks met.

TEST_F(Launch, WithPlainVariables) {
  for (const int rank : {1, 0}) start_rank(rank, "--tensor-model-parallel-size 2");
  expect_one_ranks_losses();
}

TEST_F(Launch, WithFlags) {
  for (const int rank : {0, 1}) {
    start(
        train(fmt::format("--rank {0} --local_rank {0} --world_size 2 --dist_url "
                          "tcp://localhost:{1} --pipeline-model-parallel-size 2",
                          rank, port())));
  }
  expect_one_ranks_losses();
}

TEST_F(Launch, WithSlurmsVariables) {
  for (const int rank : {0, 1}) {
    start(fmt::format(
        "SLURM_JOB_ID={1} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=localhost "
        "SLURM_PROCID={0} SLURM_LOCALID={0} {2}",
        rank, port(), train("--tensor-model-parallel-size 2")));
  }
  expect_one_ranks_losses();
}

TEST_F(Launch, UnderMpirun) {
  if (test::run("mpirun --version | grep -q 'Open MPI'").status != 0) {
    GTEST_SKIP() << "needs Open MPI's mpirun";
  }
  start("mpirun --allow-run-as-root --oversubscribe --bind-to none -np 2 " +
        train("--tensor-model-parallel-size 2"));
  expect_one_ranks_losses();
}

TEST_F(Launch, BetweenNetworkNamespaces) {
  const std::string isolated = "unshare --user --map-root-user --net ";
  if (test::run(isolated + "ip link add near type veth peer name far").status != 0) {
    GTEST_SKIP() << "needs ip, veth and the right to create network namespaces";
  }
  // The namespaces have no names, and vanish with their processes.
  const std::string rank = train("--tensor-model-parallel-size 2");
  folder().write("far.sh", fmt::format(R"(
    touch inside
    until ip link set far up 2>/dev/null; do sleep 0.01; done
    ip address add 10.0.0.2/24 dev far
    RANK=1 exec {})",
                                       rank));
  folder().write("near.sh", fmt::format(R"(
    export WORLD_SIZE=2 MASTER_ADDR=10.0.0.1
    ip link add near type veth peer name far
    ip address add 10.0.0.1/24 dev near
    ip link set near up
    unshare --net bash -e far.sh &
    until [ -e inside ]; do sleep 0.01; done
    ip link set far netns $!
    RANK=0 {}
    wait $!)",
                                        rank));
  start(isolated + "bash -e near.sh");
  expect_one_ranks_losses();
}

// The default timeout is longer than the test waits, so only noticing the death can pass it.
TEST_F(Launch, KillingARankEndsTheOther) {
  Process& survivor = start_rank(0, "", kEndless);
  Process& victim = start_rank(1, "", kEndless);
  ASSERT_TRUE(has_trained_a_step());
  kill(victim.id(), SIGKILL);
  const Outcome outcome = survivor.finish(60);
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(mentions(outcome.err, {"error: rank 1", "died", "Rank 0 stops"}));
}

TEST_F(Launch, AStoppedRankEndsTheJobAndLeavesNoProcess) {
  Process& job = start("exec " + train("--nproc 2 --distributed-timeout-minutes 0.06", kEndless));
  ASSERT_TRUE(has_trained_a_step());
  const std::vector<pid_t> ranks = test::children_of(job.id());
  ASSERT_EQ(ranks.size(), 2);
  kill(ranks[1], SIGSTOP);
  const Outcome outcome = job.finish(60);
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(mentions(outcome.err, {"rank 1 is stalled", "Rank 0 stops in"}));
  for (const pid_t rank : ranks) EXPECT_TRUE(test::ends_soon(rank));
}

TEST_F(Launch, RanksWithDifferentFlagsAreRefused) {
  for (Process* rank : {&start_rank(0, "--seed 11"), &start_rank(1, "--seed 22")}) {
    const Outcome outcome = rank->finish();
    EXPECT_EQ(outcome.status, 2);
    EXPECT_TRUE(mentions(outcome.err, {"--seed", "11 on rank 0", "22 on rank 1"}));
  }
}

TEST_F(Launch, AnErrorOnOneRankIsPrintedOnce) {
  std::filesystem::create_directory(folder() / "metrics.jsonl");
  const Outcome outcome = start(train("--nproc 2")).finish();
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(mentions(outcome.err, {"metrics.jsonl"}));
  EXPECT_EQ(occurrences(outcome.err, "error:"), 1) << outcome.err;
}

TEST_F(Launch, ABadLayoutIsPrintedOnce) {
  std::string errors;
  const char* flags = "--tensor-model-parallel-size 4";
  for (Process* rank : {&start_rank(0, flags), &start_rank(1, flags)}) {
    const Outcome outcome = rank->finish();
    EXPECT_EQ(outcome.status, 2);
    errors += outcome.err;
  }
  EXPECT_EQ(occurrences(errors, "--nproc"), 1) << errors;
}

}  // namespace
}  // namespace bevatron
