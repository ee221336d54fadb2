// Whole runs on the deferred device against the same runs on the CPU, bit for bit.

#include <gtest/gtest.h>

#include "cli/command_lines.h"
#include "comm/simulated_nccl.h"
#include "e2e/workspace.h"
#include "train/trainer.h"

namespace bevatron::test {
namespace {

constexpr std::string_view kRun =
    "--mock-data --vocab-size 61 --make-vocab-size-divisible-by 1 --num-layers 4 --hidden-size 16 "
    "--ffn-hidden-size 24 --num-attention-heads 4 --seq-length 10 --max-position-embeddings 10 "
    "--micro-batch-size 1 --global-batch-size 8 --train-iters 4 --lr 0.003 --clip-grad 0.5 "
    "--eval-interval 3 --eval-iters 1 --ddp-bucket-size 700 --log-num-zeros-in-grad "
    "--split 90,10,0";

struct Layout {
  int ranks;
  std::string flags;
};

const std::string kTp = " --tensor-model-parallel-size 2";
const std::string kPp = " --pipeline-model-parallel-size 2";
const std::string kInterleaved = kPp + " --num-layers-per-virtual-pipeline-stage 1";
const std::string kSharded = " --use-distributed-optimizer";
const std::string kOverflowing = " --fp16 --initial-loss-scale 8388608 --hysteresis 1";

const Layout kLayouts[] = {
    {1, "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"},
    {1, kOverflowing},
    {2, "--bf16 --fp8-format hybrid --sequence-parallel" + kTp},
    {3, "--global-batch-size 6"},
    {4, "--pipeline-model-parallel-size 4"},
    {4, kInterleaved + kSharded + kOverflowing},
    {4,
     "--pipeline-model-parallel-size 4 --num-layers 8 --num-layers-per-virtual-pipeline-stage 1"},
    {8, std::string(kLlama) + " --bf16 --sequence-parallel" + kTp + kPp + kSharded}};

/// Runs with ranks as threads.
class SimulatedDevice : public ::testing::Test {
 protected:
  Metrics on_cpu(const Layout& layout) {
    const TrainConfig config = next_config(layout);
    run_on_local_mesh(config.mesh, [&](Mesh& mesh) {
      cpu::CpuBackend backend(1);
      train(config, {backend, mesh});
    });
    return workspace_.metrics(std::to_string(runs_));
  }

  Metrics on(const SimulatedCluster& cluster, const Layout& layout,
             const std::function<void(int rank, AsyncBackend&)>& after_step = {}) {
    const TrainConfig config = next_config(layout);
    cluster.run(config.mesh, [&](Job& job, AsyncBackend& backend) {
      TrainSite site{backend, job.mesh()};
      if (after_step) site.after_step = [&] { after_step(job.placement().rank, backend); };
      train(config, site);
    });
    return workspace_.metrics(std::to_string(runs_));
  }

  Workspace workspace_;

 private:
  TrainConfig next_config(const Layout& layout) {
    const Path metrics = workspace_.path() / fmt::format("{}.jsonl", ++runs_);
    return train_config(
        flags_of(fmt::format("{} --metrics-file {} {}", kRun, metrics.string(), layout.flags)),
        layout.ranks, {});
  }

  int runs_ = 0;
};

TEST_F(SimulatedDevice, EveryLayoutGivesTheBitsOfTheCpuOnEveryKindOfLink) {
  uint64_t seed = 0;
  for (const Layout& layout : kLayouts) {
    SCOPED_TRACE(layout.flags);
    const Metrics expected = on_cpu(layout);
    if (layout.flags.ends_with(kOverflowing)) {
      const std::vector<double> skipped = expected.column("skipped");
      EXPECT_EQ(std::pair(skipped.front(), skipped.back()), std::pair(1.0, 0.0));
    }
    expect_same_training(on({.seed = ++seed}, layout), expected, 0);
    expect_same_training(on({.seed = ++seed, .in_issue_order = true}, layout), expected, 0);
    expect_same_training(on({.seed = ++seed, .links = DeviceLinks::gloo}, layout), expected, 0);
  }
}

TEST_F(SimulatedDevice, TheHostWaitsOncePerStep) {
  for (Layout layout : kLayouts) {
    layout.flags += " --eval-iters 0";
    std::vector<std::vector<int64_t>> counts(layout.ranks);
    on({}, layout, [&](int rank, AsyncBackend& backend) {
      counts[rank].push_back(device_of(backend).synchronisations());
    });
    for (const std::vector<int64_t>& count : counts) {
      ASSERT_EQ(count.size(), 4);
      EXPECT_EQ(count.back() - count.front(), 3) << layout.flags;
    }
  }
}

TEST_F(SimulatedDevice, ASteadyStepAsksForNoMemory) {
  std::vector<int64_t> regions;
  on({}, {1, "--train-iters 60 --eval-iters 0 --global-batch-size 32 --num-layers 1"},
     [&](int, AsyncBackend& backend) { regions.push_back(device_of(backend).regions()); });
  EXPECT_EQ(regions.back(), regions[1]);
}

TEST_F(SimulatedDevice, EachKindOfWaitIsNeeded) {
  using namespace deferred;
  const std::pair<const char*, bool (*)(int, int)> kWaits[] = {
      {"ops for uploads", [](int, int stream) { return stream == upload_stream; }},
      {"links for ops", [](int waiter, int) { return waiter > upload_stream; }},
      {"ops for links", [](int, int stream) { return stream > upload_stream; }},
      {"the host for ops", [](int waiter, int) { return waiter == host_thread; }}};
  // In fp16, a step that meets poison is skipped instead of ending the run.
  const Layout layout{2, "--fp16 --initial-loss-scale 1024 --eval-iters 0" + kSharded};
  const std::vector<double> expected = on_cpu(layout).column("loss");
  const auto survives_without = [&](bool (*is_lost)(int waiter, int stream)) {
    // Only after the first step, or the check of the links at start-up would find it.
    std::atomic<bool> losing = false;
    const SimulatedCluster cluster{
        .loses_wait = [&](int waiter, int stream) { return losing && is_lost(waiter, stream); }};
    try {
      return on(cluster, layout, [&](int, AsyncBackend&) { losing = true; }).column("loss") == expected;
    } catch (const Error&) {
      return false;
    }
  };
  EXPECT_TRUE(survives_without([](int, int) { return false; }));
  for (const auto& [name, wait] : kWaits) EXPECT_FALSE(survives_without(wait)) << name;
}

constexpr std::string_view kSimulate = "export BEVATRON_SIMULATED_DEVICE=7; ";

Outcome simulate(const Workspace& workspace, const std::string& command) {
  Outcome outcome = workspace.run(std::string(kSimulate) + command);
  EXPECT_EQ(outcome.status, 0) << command << "\n" << outcome.out << outcome.err;
  return outcome;
}

TEST(SimulatedProgram, SavesResumesEvaluatesAndGeneratesAsTheCpuDoes) {
  const Workspace workspace;
  const std::string flags = fmt::format("{} --bf16 --save-interval 9 --nproc 4{}{}", kLlama, kPp, kSharded);
  const Metrics expected = workspace.train("cpu", flags + " --save cpu");
  const std::string command = Workspace::command("device", flags + " --save device --load device");
  const Outcome first = simulate(workspace, command + " --exit-interval 5");
  EXPECT_TRUE(mentions(first.out, {"device: simulated", "links: Gloo"}));
  simulate(workspace, command);
  expect_same_training(workspace.metrics("device"), expected, 0);

  for (const std::string use : {"bevatron generate --prompt the --max-tokens 30 --load ",
                                "bevatron eval --data-path data_text_document --json --load "}) {
    const Outcome on_cpu = workspace.run(use + "cpu");
    EXPECT_EQ(on_cpu.status, 0) << on_cpu.err;
    EXPECT_EQ(simulate(workspace, use + "device").out, on_cpu.out);
  }
}

TEST(SimulatedProgram, ReportsAFailureOfAllRanksOnce) {
  const Outcome outcome = Workspace().run(
      std::string(kSimulate) + Workspace::command("run", "--nproc 2 --lr 1e30 --clip-grad 0"));
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(mentions(outcome.err, {"training diverged", "the gradient of"}));
  EXPECT_EQ(outcome.err.find("error:"), outcome.err.rfind("error:")) << outcome.err;
}

}  // namespace
}  // namespace bevatron::test
