#include <gtest/gtest.h>

#include <array>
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

constexpr std::string_view kIsolated = "unshare --user --map-root-user --net --mount";
constexpr std::string_view kNeedsNamespaces = "needs ip, veth and the right to create namespaces";

bool can_isolate_hosts() {
  return test::run(fmt::format("{} sh -c 'ip link add near type veth peer name far && "
                               "mount --bind /etc/hosts /etc/hosts'",
                               kIsolated))
             .status == 0;
}

class Launch : public ::testing::Test {
 protected:
  Process& start(const std::string& command) {
    return processes_.emplace_back(command, folder_.path());
  }

  /// One of two ranks, placed by the plain variables.
  std::string rank_command(int rank, std::string_view flags, int steps) const {
    return fmt::format("RANK={} WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={} exec {}", rank,
                       port(), train(flags, steps));
  }
  Process& start_rank(int rank, std::string_view flags, int steps = kSteps) {
    return start(rank_command(rank, flags, steps));
  }

  /// A rank each on 10.0.0.1 and 10.0.0.2. The first is called "head", and takes that for loopback.
  /// The namespaces have no names, and vanish with their processes.
  void start_two_hosts(std::string_view variables) {
    const std::string rank = train("--tensor-model-parallel-size 2");
    folder_.write("near.hosts", "127.0.1.1 head\n");
    folder_.write("far.hosts", "10.0.0.1 head\n");
    folder_.write("far.sh", fmt::format(R"(
      mount --bind far.hosts /etc/hosts
      touch inside
      until ip link set far up 2>/dev/null; do sleep 0.01; done
      ip address add 10.0.0.2/24 dev far
      RANK=1 exec {})",
                                        rank));
    folder_.write("near.sh", fmt::format(R"(
      export WORLD_SIZE=2 {}
      mount --bind near.hosts /etc/hosts
      ip link add near type veth peer name far
      ip address add 10.0.0.1/24 dev near
      ip link set near up
      unshare --net --mount bash -e far.sh &
      until [ -e inside ]; do sleep 0.01; done
      ip link set far netns $!
      RANK=0 {}
      wait $!)",
                                         variables, rank));
    start(fmt::format("{} bash -e near.sh", kIsolated));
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
  if (!can_isolate_hosts()) GTEST_SKIP() << kNeedsNamespaces;
  start_two_hosts("MASTER_ADDR=10.0.0.1");
  expect_one_ranks_losses();
}

TEST_F(Launch, BetweenHostsOfWhichRankZerosCallsItselfLoopback) {
  if (!can_isolate_hosts()) GTEST_SKIP() << kNeedsNamespaces;
  start_two_hosts("MASTER_ADDR=head LOCAL_WORLD_SIZE=1");
  expect_one_ranks_losses();
}

TEST_F(Launch, RankZeroListensOnlyWhereItWasTold) {
  if (!can_isolate_hosts()) GTEST_SKIP() << kNeedsNamespaces;
  const auto listeners = [&](std::string_view host) {
    folder().write("hosts", "127.0.1.1 head\n");
    folder().write(
        "look.sh",
        fmt::format(R"(
      mount --bind hosts /etc/hosts
      ip link set lo up
      ip link add near type veth peer name far
      ip address add 10.0.0.1/24 dev near
      ip link set near up
      {} &
      until grep ' 0A ' /proc/net/tcp; do sleep 0.01; done
      kill -KILL $!)",
                    train(fmt::format("--rank 0 --world-size 2 --dist-url tcp://{}:4096", host))));
    return test::run(fmt::format("{} bash -e look.sh", kIsolated), folder().path()).out;
  };
  EXPECT_TRUE(mentions(listeners("head"), {" 0101007F:1000 "}));
  EXPECT_TRUE(mentions(listeners("10.0.0.1"), {" 0100000A:1000 "}));
}

TEST_F(Launch, WhoLacksTheSecretCannotJoinOrLearnTheIdOrEndTheJob) {
  const test::TempFolder home;
  const test::TempFolder other_home;
  const auto rank = [&](int number, const test::TempFolder& at, std::string_view id) {
    return fmt::format("HOME='{}' BEVATRON_JOB_ID={} {}", at.path().string(), id,
                       rank_command(number, "", kSteps));
  };
  start(rank(0, home, "id-of-ours"));
  for (const std::string_view id : {"guess", "id-of-ours"}) {
    const Outcome outsider = test::run(rank(1, other_home, id), folder().path());
    ASSERT_EQ(outsider.status, 1);
    EXPECT_TRUE(mentions(outsider.err, {"another secret", "BEVATRON_JOB_SECRET",
                                        (other_home / ".bevatron/job-secret").string()}));
    EXPECT_EQ(occurrences(outsider.err, "id-of-ours"), 0);
  }
  start(rank(1, home, "id-of-ours"));
  expect_one_ranks_losses();
}

TEST_F(Launch, HostsThatShareNoHomeMeetWithAGivenSecretAndWriteItNowhere) {
  constexpr std::string_view kSecret = "a-secret-for-this-test";
  const std::array<test::TempFolder, 2> homes;
  for (const int rank : {0, 1}) {
    start(fmt::format(
        "HOME='{}' BEVATRON_JOB_SECRET={} {} >log{} 2>&1", homes[rank].path().string(), kSecret,
        rank_command(rank, "--save run --save-interval 9 --tensorboard-dir run", kSteps), rank));
  }
  expect_one_ranks_losses();
  EXPECT_EQ(test::run(fmt::format("grep -r {} .", kSecret), folder().path()).status, 1);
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

TEST_F(Launch, AStrayWithOtherFlagsIsTurnedAwayAndTheJobGoesOn) {
  start_rank(0, "");
  const Outcome stray = test::run(rank_command(1, "--seed 22", kSteps), folder().path());
  EXPECT_EQ(stray.status, 2);
  EXPECT_TRUE(mentions(stray.err, {"--seed", "1234 on rank 0", "22 on rank 1"}));
  start_rank(1, "");
  expect_one_ranks_losses();
}

TEST_F(Launch, AStrayWithoutItsDataIsTurnedAwayAndTheJobGoesOn) {
  test::run(
      "seq 99 | bevatron preprocess --input /dev/stdin --output-prefix set --tokenizer-type "
      "NullTokenizer --vocab-size 100",
      folder().path());
  const auto command = [&](int rank, const std::string& data) {
    std::string line = rank_command(rank, "--split 1", kSteps);
    return line.replace(line.find("--mock-data"), sizeof "--mock-data" - 1, "--data-path " + data);
  };
  Process& first = start(command(0, "set_text_document"));
  EXPECT_TRUE(mentions(test::run(command(1, "nothing"), folder().path()).err, {"nothing.idx"}));
  start(command(1, "set_text_document"));
  const Outcome outcome = first.finish();
  EXPECT_EQ(outcome.status, 0) << outcome.err;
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
