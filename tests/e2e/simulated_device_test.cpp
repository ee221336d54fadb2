// Whole runs on the deferred device against the same runs on the CPU, bit for bit.

#include <gtest/gtest.h>

#include "comm/simulated_nccl.h"
#include "config/command_lines.h"
#include "config/retro_project.h"
#include "e2e/workspace.h"
#include "support/images.h"
#include "train/trainer.h"

namespace bevatron::test {
namespace {

using namespace std::string_literals;

constexpr std::string_view kDeviceRun =
    "--make-vocab-size-divisible-by 1 --num-layers 4 --hidden-size 16 "
    "--ffn-hidden-size 24 --num-attention-heads 4 "
    "--micro-batch-size 1 --global-batch-size 8 --train-iters 4 --lr 0.003 --clip-grad 0.5 "
    "--eval-interval 3 --eval-iters 1 --ddp-bucket-size 700 --log-num-zeros-in-grad";

struct DeviceLayout {
  int ranks;
  std::string flags;
  std::string data = "--mock-data --vocab-size 61 --seq-length 10 --split 90,10,0";
};

constexpr const char* kTp = " --tensor-model-parallel-size 2";
constexpr const char* kPp = " --pipeline-model-parallel-size 2";
constexpr const char* kInterleaved = " --num-layers-per-virtual-pipeline-stage 1";
constexpr const char* kSharded = " --use-distributed-optimizer";
constexpr const char* kOverflowing = " --fp16 --initial-loss-scale 8388608 --hysteresis 1";

std::vector<DeviceLayout> device_layouts() {
  return {{1, "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"},
          {1, kOverflowing},
          {2, "--bf16 --fp8-format hybrid --sequence-parallel"s + kTp},
          {4, fmt::format("{} {} --bf16 --sequence-parallel{}{}", kLlama, kOptions, kTp, kPp)},
          {2, fmt::format("{} {}{}", kLlama, kOtherOptions, kTp)},
          {3, "--global-batch-size 6"},
          {4, "--pipeline-model-parallel-size 4"},
          {4, std::string(kPp) + kInterleaved + kSharded + kOverflowing},
          {4, "--pipeline-model-parallel-size 4 --num-layers 8"s + kInterleaved},
          {8, std::string(kLlama) + " --bf16 --sequence-parallel" + kTp + kPp + kSharded}};
}

constexpr std::string_view kSimulate = "export BEVATRON_SIMULATED_DEVICE=7; ";

Outcome simulate(const Workspace& workspace, const std::string& command) {
  Outcome outcome = workspace.run(std::string(kSimulate) + command);
  EXPECT_EQ(outcome.status, 0) << command << "\n" << outcome.out << outcome.err;
  return outcome;
}

/// Runs with ranks as threads.
class SimulatedDevice : public ::testing::Test {
 protected:
  Metrics on_cpu(const DeviceLayout& layout) {
    const TrainConfig config = next_config(layout);
    run_on_local_mesh(config.mesh, [&](Mesh& mesh) {
      cpu::CpuBackend backend(1);
      train(config, {backend, mesh});
    });
    return workspace_.metrics(std::to_string(runs_));
  }

  Metrics on(const SimulatedCluster& cluster, const DeviceLayout& layout,
             const std::function<void(int rank, AsyncBackend&)>& after_step = {}) {
    const TrainConfig config = next_config(layout);
    cluster.run(config.mesh, [&](Job& job, AsyncBackend& backend) {
      TrainSite site{backend, job.mesh()};
      if (after_step) site.after_step = [&] { after_step(job.placement().rank, backend); };
      train(config, site);
    });
    return workspace_.metrics(std::to_string(runs_));
  }

  Metrics expect_bits_of_the_cpu(const DeviceLayout& layout) {
    SCOPED_TRACE(layout.flags);
    Metrics expected = on_cpu(layout);
    expect_same_training(on({.seed = runs_}, layout), expected, 0);
    expect_same_training(on({.seed = runs_, .in_issue_order = true}, layout), expected, 0);
    expect_same_training(on({.seed = runs_, .links = DeviceLinks::gloo}, layout), expected, 0);
    return expected;
  }

  /// Besides the `routings` of a step on each rank.
  void expect_one_wait_per_step(DeviceLayout layout, int routings = 0) {
    layout.flags += " --eval-interval 100";
    std::vector<std::vector<int64_t>> counts(layout.ranks);
    on({}, layout, [&](int rank, AsyncBackend& backend) {
      counts[rank].push_back(device_of(backend).synchronisations());
    });
    for (const std::vector<int64_t>& count : counts) {
      ASSERT_EQ(count.size(), 4);
      EXPECT_EQ(count.back() - count.front(), 3 * (1 + routings)) << layout.flags;
    }
  }

  Workspace workspace_;

 private:
  TrainConfig next_config(const DeviceLayout& layout) {
    const Path metrics = workspace_.path() / fmt::format("{}.jsonl", ++runs_);
    const Flags flags = flags_of(fmt::format("{} {} --metrics-file {} {}", kDeviceRun, layout.data,
                                             metrics.string(), layout.flags));
    return train_config(with_project_flags(flags, {}), layout.ranks, {});
  }

  uint64_t runs_ = 0;
};

TEST_F(SimulatedDevice, EveryLayoutGivesTheBitsOfTheCpuOnEveryKindOfLink) {
  for (const DeviceLayout& layout : device_layouts()) {
    const std::vector<double> skipped = expect_bits_of_the_cpu(layout).column("skipped");
    if (!layout.flags.ends_with(kOverflowing)) continue;
    EXPECT_EQ(std::pair(skipped.front(), skipped.back()), std::pair(1.0, 0.0)) << layout.flags;
  }
}

TEST_F(SimulatedDevice, TheHostWaitsOncePerStep) {
  for (const DeviceLayout& layout : device_layouts()) expect_one_wait_per_step(layout);
}

TEST_F(SimulatedDevice, MixturesKeepTheRulesAndWaitOnceForEachRouting) {
  const std::string mixture = "--num-experts 4 --global-batch-size 4 --moe-z-loss-coeff 0.01 ";
  const std::string steered =
      "--moe-router-score-function sigmoid --moe-router-enable-expert-bias "
      "--moe-expert-capacity-factor 1 --moe-aux-loss-coeff 0.1 ";
  const std::string spread = "--expert-model-parallel-size 2";
  // A rank's layers, times its microbatches, times its forward passes.
  const std::pair<DeviceLayout, int> cases[] = {
      {{1, mixture + "--moe-router-load-balancing-type sinkhorn --recompute-granularity full"},
       4 * 4 * 2},
      {{4, mixture + steered + "--expert-model-parallel-size 4 --bf16"}, 4 * 1},
      {{4, mixture + spread + kPp + kInterleaved}, 2 * 2},
      {{8, mixture + steered + spread + kTp + kPp + kSharded}, 2 * 2}};
  for (const auto& [layout, routings] : cases) {
    expect_bits_of_the_cpu(layout);
    expect_one_wait_per_step(layout, routings);
  }
}

TEST_F(SimulatedDevice, EmptyStagesAndCurrentScalesKeepTheRules) {
  const DeviceLayout layout{
      6,
      "--pipeline-model-parallel-size 3 --pipeline-model-parallel-layout Et||tt|t||L "
      "--microbatch-group-size-per-virtual-pipeline-stage 4 --global-batch-size 7 --bf16 "
      "--fp8-format hybrid --fp8-recipe tensorwise --sequence-parallel --tp-comm-overlap "
      "--recompute-activations --recompute-modules mlp"s +
          kTp};
  expect_bits_of_the_cpu(layout);
  expect_one_wait_per_step(layout);
}

TEST_F(SimulatedDevice, ContextParallelismKeepsTheRules) {
  const std::string common = "--seq-length 19 --global-batch-size 2 --context-parallel-size ";
  const std::pair<DeviceLayout, int> cases[] = {
      {{4, common + "4 --bf16 --attention-dropout 0 --cp-comm-type p2p all_gather a2a a2a+p2p "
                    "--hierarchical-context-parallel-sizes 2 2"},
       0},
      {{8, fmt::format("{}2 {} {} --sequence-parallel{}{}{}", common, kLlama, kOptions, kTp, kPp,
                       kInterleaved)},
       0},
      {{2, common + "2 --num-experts 4 --expert-model-parallel-size 2 "
                    "--moe-expert-capacity-factor 1"},
       4 * 2}};
  for (auto [layout, routings] : cases) {
    layout.data = "--mock-data --vocab-size 61 --split 90,10,0";
    expect_bits_of_the_cpu(layout);
    expect_one_wait_per_step(layout, routings);
  }
}

TEST_F(SimulatedDevice, RetroKeepsTheRules) {
  const DeviceLayout layout{
      4, "--num-layers 6 --retro-encoder-layers 1 --global-batch-size 4"s + kTp + kSharded,
      fmt::format(
          "--data-path {0}/data_text_document --tokenizer-type ByteTokenizer --split 90,10,0 "
          "--seq-length 12 --retro-project-dir {0}/project --retro-add-retriever",
          workspace_.path().string())};
  const std::string flags =
      fmt::format("{} {} --global-batch-size 4 --threads 1", kDeviceRun, layout.data);
  simulate(workspace_, "bevatron retro build --retro-gpt-chunk-length 4 " + flags);
  simulate(workspace_, "bevatron retro query " + flags);
  expect_bits_of_the_cpu(layout);
  expect_one_wait_per_step(layout);
}

TEST_F(SimulatedDevice, ImageModelsKeepTheRules) {
  std::string records;
  for (int at = 0; at < 24; ++at) {
    workspace_.write(fmt::format("{}.png", at), png_file(6 + 3 * (at % 4), 7, at));
    records += fmt::format(R"({{"image": "{0}.png", "conversations": [{{"from": "human", )"
                           R"("value": "?"}}, {{"from": "gpt", "value": "{0}"}}]}})"
                           "\n",
                           at);
  }
  workspace_.write("records.jsonl", records);
  simulate(workspace_,
           "bevatron preprocess --input records.jsonl --image-folder . "
           "--output-prefix set --split 2,1");
  const DeviceLayout layout{
      4, "--bf16 --global-batch-size 4 --sequence-parallel"s + kTp + kPp,
      fmt::format(
          "--data-path {}/set --dataloader-type external --decoder-seq-length 48 "
          "--vision-model-type clip --img-h 8 --img-w 8 --patch-dim 4 --use-tiling "
          "--max-num-tiles 2 --use-thumbnail --tokenizer-type ByteTokenizer --sft-template "
          "plain --vision-num-layers 1 --vision-hidden-size 8 --vision-num-attention-heads 2",
          workspace_.path().string())};
  expect_bits_of_the_cpu(layout);
  expect_one_wait_per_step(layout);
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
  const DeviceLayout layout{2, "--fp16 --initial-loss-scale 1024 --eval-iters 0"s + kSharded};
  const std::vector<double> expected = on_cpu(layout).column("loss");
  const auto survives_once = [&](bool (*is_lost)(int waiter, int stream), uint64_t seed) {
    // Only after the first step, or the check of the links at start-up would find it.
    std::atomic<bool> losing = false;
    const SimulatedCluster cluster{.seed = seed, .loses_wait = [&](int waiter, int stream) {
                                     return losing && is_lost(waiter, stream);
                                   }};
    try {
      return on(cluster, layout, [&](int, AsyncBackend&) { losing = true; }).column("loss") ==
             expected;
    } catch (const Error&) {
      return false;
    }
  };
  // A lost wait is a race, which one order of work may happen to hide.
  const auto survives_without = [&](bool (*is_lost)(int waiter, int stream)) {
    for (uint64_t seed = 0; seed < 8; ++seed) {
      if (!survives_once(is_lost, seed)) return false;
    }
    return true;
  };
  EXPECT_TRUE(survives_without([](int, int) { return false; }));
  for (const auto& [name, wait] : kWaits) EXPECT_FALSE(survives_without(wait)) << name;
}

TEST(SimulatedProgram, SavesResumesEvaluatesAndGeneratesAsTheCpuDoes) {
  const Workspace workspace;
  const std::string flags =
      fmt::format("{} --bf16 --save-interval 9 --nproc 4{}{}", kLlama, kPp, kSharded);
  const Metrics expected = workspace.train("cpu", flags + " --save cpu");
  const std::string command = Workspace::command("device", flags + " --save device --load device");
  const Outcome first = simulate(workspace, command + " --exit-interval 5");
  EXPECT_TRUE(mentions(first.out, {"device: simulated", "links: TCP"}));
  simulate(workspace, command);
  expect_same_training(workspace.metrics("device"), expected, 0);

  for (const std::string use : {"bevatron generate --prompt the --tokens 30 --load ",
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
