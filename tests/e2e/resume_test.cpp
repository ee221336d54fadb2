// Stopping and resuming, on purpose and otherwise.

#include <csignal>
#include <fstream>
#include <random>
#include <thread>

#include "comm/reserved_port.h"
#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kSaving = "--save run --load run --save-interval 4";
constexpr std::string_view kEndless = "--train-iters 100000 --eval-interval 100000";

/// The last rank that a launcher started, or else the process itself.
pid_t some_rank(const Process& job) {
  pid_t found = job.id();
  std::ifstream children(fmt::format("/proc/{0}/task/{0}/children", job.id()));
  for (pid_t child = 0; children >> child;) found = child;
  return found;
}

class Resume : public ::testing::Test, protected Workspace {
 protected:
  /// Trains up to iteration 4 with the first flags, and then to the end with the second.
  Metrics interrupted(std::string_view first, std::string_view second) {
    fs::remove_all(path() / "run");
    fs::remove(path() / "resumed.jsonl");
    EXPECT_EQ(train("resumed", fmt::format("{} --exit-interval 4 {}", kSaving, first)).steps.size(),
              4U);
    return train("resumed", fmt::format("{} {}", kSaving, second));
  }

  int64_t tracked_iteration() const {
    return std::stol(contents_of(path() / "run/latest_checkpointed_iteration.txt"));
  }

  /// The bytes of a checkpoint's shards, in the order of their names.
  std::map<Path, std::string> shards(const Path& folder) const {
    std::map<Path, std::string> found;
    for (const auto& entry : fs::directory_iterator(path() / folder)) {
      if (entry.path().extension() == ".safetensors")
        found[entry.path().filename()] = contents_of(entry);
    }
    EXPECT_FALSE(found.empty());
    return found;
  }
};

TEST_F(Resume, IsBitIdenticalOnTheSameLayout) {
  int runs = 0;
  for (const char* flags :
       {"", "--async-save --dataloader-type cyclic",
        "--fp16 --initial-loss-scale 262144 --loss-scale-window 2",
        "--bf16 --fp8-format hybrid --fp8-amax-history-len 5 --fp8-amax-compute-algo max",
        ("--bf16 --nproc 8 --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 "
         "--use-distributed-optimizer --async-save")}) {
    SCOPED_TRACE(flags);
    const std::string name = fmt::format("whole{}", ++runs);
    const Metrics expected =
        train(name, fmt::format("{} --save {} --save-interval 99", flags, name));
    expect_same_training(interrupted(flags, flags), expected, 0);
    EXPECT_TRUE(shards("run/iter_0000008") == shards(Path(name) / "iter_0000008"));
  }
}

TEST_F(Resume, WorksAcrossLayouts) {
  constexpr const char* kLayouts[] = {
      "",
      "--nproc 4 --tensor-model-parallel-size 2 --sequence-parallel --use-distributed-optimizer",
      ("--nproc 4 --pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1 "
       "--use-distributed-optimizer"),
      "--nproc 4 --tensor-model-parallel-size 4", ""};
  for (const std::string_view model : {kGpt, kLlama}) {
    const Metrics expected = train(model.empty() ? "gpt" : "llama", model);
    for (size_t i = 0; i + 1 < std::size(kLayouts); ++i) {
      SCOPED_TRACE(fmt::format("{} from '{}' to '{}'", model, kLayouts[i], kLayouts[i + 1]));
      // The architecture comes from the checkpoint.
      expect_same_training(interrupted(fmt::format("{} {}", model, kLayouts[i]), kLayouts[i + 1]),
                           expected, 1e-4);
    }
  }
}

TEST_F(Resume, ACyclicOrderStaysAsItBegan) {
  const Metrics expected = train("whole", "--dataloader-type cyclic --nproc 2");
  expect_same_training(
      interrupted("--dataloader-type cyclic --nproc 2", "--dataloader-type cyclic --nproc 4"),
      expected, 1e-4);
}

TEST_F(Resume, FlagsChooseWhatIsLoaded) {
  const Metrics whole = train("whole", "--save run --save-interval 4 --exit-interval 4");
  const MetricsLine finetuned = train("finetune", "--load run --finetune").steps.front();
  EXPECT_EQ(finetuned.at("iteration"), 1);
  EXPECT_LT(finetuned.at("loss"), whole.steps.front().at("loss") - 0.3);
  EXPECT_EQ(
      train("pretrained", "--load new --save new --save-interval 8 --pretrained-checkpoint run")
          .steps.front()
          .at("loss"),
      finetuned.at("loss"));

  const MetricsLine fresh_optimizer = train("no_optim", "--load run --no-load-optim").steps.front();
  EXPECT_EQ(fresh_optimizer.at("consumed_samples"), 40);
  EXPECT_EQ(fresh_optimizer.at("lr"), 0.003);

  EXPECT_TRUE(mentions(failure("--load run --lr 0.001", 2),
                       {"--lr: saved 0.003, given 0.001", "--override-opt_param-scheduler"}));
  EXPECT_EQ(
      train("given", "--load run --lr 0.001 --override-opt_param-scheduler").steps[0].at("lr"),
      0.0005);
  EXPECT_EQ(train("saved", "--load run --lr 0.001 --use-checkpoint-opt_param-scheduler")
                .steps[0]
                .at("lr"),
            0.0015);
  EXPECT_NE(train("seed", "--load run --seed 5 --new-data").steps[0].at("loss"),
            train("no_rng", "--load run --seed 5 --new-data --no-load-rng").steps[0].at("loss"));

  train("light", "--save light --save-interval 4 --exit-interval 4 --no-save-optim");
  EXPECT_TRUE(mentions(failure("--load light"), {"no optimizer state", "--no-load-optim"}));
}

TEST_F(Resume, AFlippedByteIsNamedAndTheOlderCheckpointServes) {
  const std::string flags = fmt::format("{} --nproc 2 --tensor-model-parallel-size 2", kSaving);
  const Metrics expected = train("whole", flags);
  const auto flip = [&](const Path& folder) {
    const Path shard = folder / shards(folder).rbegin()->first;
    std::string bytes = contents_of(path() / shard);
    bytes[bytes.size() - 100] ^= 1;
    write(shard, bytes);
    return shard.string();
  };
  const std::string damaged = flip("run/iter_0000008");
  const Outcome outcome = run(command("again", flags));
  EXPECT_TRUE(mentions(outcome.err, {damaged, "older checkpoint"}));
  const std::vector<double> losses = expected.column("loss");
  EXPECT_EQ(metrics("again").column("loss"), std::vector(losses.begin() + 4, losses.end()));
  EXPECT_EQ(run("bevatron inspect run").status, 0);

  flip("run/iter_0000008");
  const std::string oldest = flip("run/iter_0000004");
  EXPECT_TRUE(mentions(failure(flags), {oldest, "Restore it from a copy"}));
}

TEST_F(Resume, NothingButAResumeFallsBackOnAnOlderCheckpoint) {
  train("whole", kSaving);
  const Path newest = "run/iter_0000008";
  for (const Path& file : {newest / shards(newest).begin()->first, newest / "checkpoint.json"}) {
    std::string bytes = contents_of(path() / file);
    for (size_t place = bytes.size() / 8; place < bytes.size(); place += 512) bytes[place] ^= 1;
    write(file, bytes);
    for (const std::string& use :
         {std::string("bevatron generate --prompt x"), command("tuned", "--finetune"),
          std::string("bevatron eval --data-path data_text_document"),
          std::string("bevatron convert --to hf --save out"), command("only", "--skip-train")}) {
      const Outcome outcome = run(use + " --load run");
      EXPECT_EQ(outcome.status, 1) << use;
      EXPECT_TRUE(mentions(outcome.err, {file.string()})) << use;
    }
  }
  succeed("bevatron generate --prompt x --tokens 1 --load run/iter_0000004");
}

TEST_F(Resume, ASignalToTheLauncherOrToOneRankSavesOneStepAndExits) {
  const std::string flags =
      fmt::format("{} {} --save-interval 100000 --nproc 2", kSaving, kEndless);
  for (const auto [signal, to_rank] : {std::pair{SIGTERM, false},
                                       {SIGINT, false},
                                       {SIGUSR1, false},
                                       {SIGHUP, false},
                                       {SIGUSR2, false},
                                       {SIGTERM, true},
                                       {SIGHUP, true},
                                       {SIGXCPU, true}}) {
    Process job("exec " + command("run", flags), path());
    ASSERT_TRUE(job.wait_for_output("lm loss"));
    ASSERT_EQ(::kill(to_rank ? some_rank(job) : job.id(), signal), 0);
    const Outcome outcome = job.finish();
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_EQ(tracked_iteration(), std::ssize(metrics("run").steps));
  }
}

TEST_F(Resume, UnderNohupAHangUpStopsNothing) {
  Process job(
      "exec nohup " + command("run", fmt::format("{} {} --exit-interval 60", kSaving, kEndless)),
      path());
  ASSERT_TRUE(job.wait_for_output("lm loss"));
  ::kill(job.id(), SIGHUP);
  EXPECT_EQ(job.finish().status, 0);
  EXPECT_EQ(tracked_iteration(), 60);
}

TEST_F(Resume, ALogThatCannotBeWrittenDoesNotEndTheRun) {
  const Outcome outcome =
      succeed(command("run", fmt::format("{} --metrics-file /dev/full", kSaving)));
  EXPECT_TRUE(mentions(outcome.err, {"--metrics-file", "No space left", "goes on"}));
  EXPECT_EQ(tracked_iteration(), 8);

  // The events outgrow the limit on a file's size, and the next try begins a new file.
  succeed(
      "ulimit -f 8; " +
      command(
          "run",
          "--num-layers 1 --global-batch-size 1 --train-iters 130 "
          "--log-interval 130 --eval-iters 0 --metrics-file /dev/null --tensorboard-dir board"));
  EXPECT_EQ(snapshot("board").size(), 2U);
}

TEST_F(Resume, ASignalEndsARankThatStillWaitsForItsPeers) {
  const ReservedPort port;
  const Outcome outcome =
      run(fmt::format("RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={} timeout "
                      "--preserve-status -k 60 1 {}",
                      port.number(), command("run", kSaving)));
  EXPECT_EQ(outcome.status, 128 + SIGTERM);
}

TEST_F(Resume, ASignalCutsAnEvaluationShort) {
  Process job(
      "exec " + command("run",
                        fmt::format("{} --nproc 2 --eval-interval 2 --eval-iters 200000", kSaving)),
      path());
  ASSERT_TRUE(job.wait_for_output("iteration        2/"));
  ::kill(job.id(), SIGTERM);
  EXPECT_EQ(job.finish(60).status, 0);
  EXPECT_EQ(tracked_iteration(), 2);
  EXPECT_TRUE(metrics("run").validations.empty());
}

TEST_F(Resume, ASecondJobIsRefusedAndTheFolderWaitsForTheFirstCheckpoint) {
  const std::string flags = fmt::format("{} {} --save-interval 100000", kSaving, kEndless);
  const Process first("exec " + command("run", flags), path());
  ASSERT_TRUE(first.wait_for_output("lm loss"));
  EXPECT_TRUE(mentions(failure(flags), {"run", "another job"}));
  EXPECT_FALSE(fs::exists(path() / "run"));
}

TEST_F(Resume, ASaveThatCannotBeWrittenKeepsTheLastCheckpoint) {
  const Metrics expected = train("whole", "");
  train("run", fmt::format("{} --exit-interval 4", kSaving));
  const Outcome outcome = run(
      "ulimit -f 100; " + command("lost", fmt::format("{} --keep-last-checkpoints 1", kSaving)));
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(mentions(outcome.err, {"cannot write", ".safetensors"}));
  expect_same_training(train("run", kSaving), expected, 0);
}

TEST_F(Resume, AFullDiskKeepsTheLastCheckpoint) {
  create_folder(path() / "disk");
  const std::string on_small_disk = "unshare -rm sh -c 'mount -t tmpfs -o size=700k none disk";
  if (run(on_small_disk + "'").status != 0) GTEST_SKIP() << "cannot mount a small file system";
  const std::string job = command("full", "--save disk/run --save-interval 4");
  const Outcome outcome = run(fmt::format("{} && ! {} && cp -r disk/run run'", on_small_disk, job));
  EXPECT_EQ(outcome.status, 0);
  EXPECT_TRUE(mentions(outcome.err, {"cannot write", "No space left"}));
  EXPECT_EQ(tracked_iteration(), 4);
  EXPECT_EQ(train("resumed", kSaving).steps.back().at("loss"),
            metrics("full").steps.back().at("loss"));
}

// The job saves after each of its very short steps, so nearly every moment is one of saving.
// Without clipping and tied weights, two pipeline stages compute the very bits that one does.
TEST_F(Resume, TwoHundredKillsNeverLoseACheckpoint) {
  const std::string flags = fmt::format(
      "{} --num-layers 2 --global-batch-size 2 --seq-length 4 --clip-grad 0 "
      "--untie-embeddings-and-output-weights",
      kEndless);
  std::mt19937 random(1);
  int64_t committed = 0;
  for (int kill = 0; kill < 200; ++kill) {
    const std::string variant =
        fmt::format("{} --save-interval 1 --keep-last-checkpoints {} {} {}", kSaving, 1 + kill % 3,
                    kill % 2 == 0 ? "--async-save" : "",
                    kill % 10 >= 8 ? "--nproc 2 --pipeline-model-parallel-size 2" : "");
    Process job("exec " + command("run", fmt::format("{} {}", flags, variant)), path());
    ASSERT_TRUE(job.wait_for_output("lm loss")) << "kill " << kill << ": " << job.finish(1).err;
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 30000));
    ::kill(some_rank(job), SIGKILL);
    const Outcome outcome = job.finish();
    ASSERT_TRUE(committed == 0 || outcome.err.find("warning") == std::string::npos) << outcome.err;
    if (committed == 0 && !fs::exists(path() / "run")) continue;
    ASSERT_GE(tracked_iteration(), committed);
    committed = tracked_iteration();
  }
  ASSERT_GT(committed, 0);

  const std::string ending = fmt::format("{} --exit-interval {}", flags, committed + 5);
  const MetricsLine last = train("run", fmt::format("{} {}", ending, kSaving)).steps.back();
  EXPECT_EQ(last.at("loss"), train("whole", ending).steps.back().at("loss"));
}

}  // namespace
}  // namespace bevatron::test
