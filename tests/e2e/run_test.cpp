// `bevatron run` on scripts in the styles that Megatron's users write.

#include <fmt/core.h>

#include <csignal>

#include "comm/reserved_port.h"
#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

constexpr std::string_view kFlags =
    "--data-path data_text_document --tokenizer-type ByteTokenizer --split 100,0,0 "
    "--num-layers 2 --hidden-size 16 --num-attention-heads 4 --seq-length 16 "
    "--max-position-embeddings 16 --micro-batch-size 1 --global-batch-size 4 --train-iters 3 "
    "--lr 0.003 --log-interval 1 --threads 1";

/// Starts each task of `srun -n N` with Slurm's variables, and keeps their output to itself.
constexpr std::string_view kSrun = R"(#!/bin/bash
tasks=$2; shift 2; children=()
[[ -z $ELSEWHERE ]] || set -- "${@//$BEVATRON_SESSIONS/\/nowhere}"
for ((task = 0; task < tasks; ++task)); do
  SLURM_JOB_ID=$$ SLURM_STEP_ID=0 SLURM_PROCID=$task SLURM_LOCALID=$task SLURM_NTASKS=$tasks \
    SLURM_STEP_NODELIST=localhost "$@" >>slurm.log 2>&1 &
  children+=($!)
done
status=0; for child in "${children[@]}"; do wait "$child" || status=$?; done; exit $status
)";

class RunTest : public testing::Test {
 protected:
  /// Scripts find a small run's flags in $FLAGS.
  std::string command(std::string_view script, std::string_view options) const {
    work_.write("job.sh", script);
    return fmt::format(R"(mkdir -p tmp; export FLAGS='{}' TMPDIR=$PWD/tmp PATH="$PWD/bin:$PATH"; )"
                       "exec bevatron run {} job.sh",
                       kFlags, options);
  }
  Outcome run(std::string_view script, std::string_view options = "") const {
    return work_.run(command(script, options));
  }
  /// What follows "bevatron train " in the command that the script comes down to.
  std::string translate(std::string_view script, std::string_view options = "") const {
    const Outcome outcome = run(script, fmt::format("--dry-run {}", options));
    EXPECT_EQ(outcome.status, 0) << script << "\n" << outcome.err;
    constexpr std::string_view kStart = "bevatron train ";
    if (!outcome.out.starts_with(kStart)) return outcome.out;
    return outcome.out.substr(kStart.size(), outcome.out.size() - kStart.size() - 1);
  }
  void install(const Path& name, std::string_view text) const {
    create_folder((work_ / name).parent_path());
    std::filesystem::permissions(work_.write(name, text), std::filesystem::perms::owner_all);
  }
  /// The script must train as `bevatron train` does on one rank.
  Outcome expect_trains(std::string_view script, std::string_view options = "") {
    const std::string name = fmt::format("run{}", ++runs_);
    const Outcome outcome =
        run(script, fmt::format("--set '--metrics-file {}.jsonl' {}", name, options));
    EXPECT_EQ(outcome.status, 0) << script << "\n" << outcome.err;
    if (runs_ == 1) work_.run(fmt::format("bevatron train {} --metrics-file direct.jsonl", kFlags));
    expect_same_training(work_.metrics(name), work_.metrics("direct"), 1e-4);
    EXPECT_TRUE(std::filesystem::is_empty(work_ / "tmp"));
    return outcome;
  }

  Workspace work_;
  int runs_ = 0;
};

TEST_F(RunTest, ReadsEachLaunchersRanks) {
  work_.write("hosts", "a slots=4 # first\r\n\r\nb slots=4\r\nc slots=4\r\n");
  const std::pair<const char*, int> launches[] = {
      {"python pretrain_gpt.py", 1},
      {"python3.10 -uB -W ignore ../../pretrain_gpt.py", 1},
      {"python -m pretrain_gpt", 1},
      {"torchrun --nproc_per_node 8 --nnodes 2 --node_rank 1 examples/multimodal/train.py", 16},
      {"torchrun --standalone --nproc-per-node=3 --master_addr $UNSET --tee 3 pretrain_retro.py",
       3},
      {"python -m torch.distributed.run --nproc_per_node 2 python -u /x/sft_retro.py", 2},
      {"python -u -m torch.distributed.launch --use_env --nproc_per_node=4 pretrain_gpt.py", 4},
      {"CUDA_VISIBLE_DEVICES= deepspeed pretrain_gpt.py", 1},
      {"deepspeed --num_gpus 2 --num_nodes=1 finetune_megatron_llama.py", 2},
      {"deepspeed --include localhost:0,1,2 pretrain_gpt.py", 3},
      {"deepspeed -H hosts --exclude b pretrain_gpt.py", 8},
      {"srun -lN2 --ntasks-per-node 3 --container-image x --exclusive python pretrain_gpt.py", 6},
      {"srun -N 4 torchrun --nnodes 4 --nproc_per_node 2 --rdzv_backend c10d pretrain_gpt.py", 8},
      {"mpirun --allow-run-as-root -np 5 --mca a b -x C=d /opt/bin/python pretrain_gpt.py", 5},
      {"mpirun -H a:4,b:2 python pretrain_gpt.py", 6},
      {"mpirun -npernode 8 -H a,b python pretrain_gpt.py", 16},
      {"torchrun --nproc_per_node 2 --master_port $UNSET pretrain_gpt.py", 2},
      {"#SBATCH --wait\n#SBATCH -n 3\nset -u; : $SLURMD_NODENAME; srun python pretrain_gpt.py", 3},
  };
  for (const auto& [launch, ranks] : launches) {
    EXPECT_EQ(translate(fmt::format("{} --lr 1", launch)), fmt::format("--nproc {} --lr 1", ranks))
        << launch;
  }
}

TEST_F(RunTest, AWorldSizeMakesUpForCountsThatTheScriptCannotFind) {
  EXPECT_EQ(translate("torchrun --nproc_per_node 0 --nnodes $UNSET --node_rank 0 pretrain_gpt.py",
                      "--world-size 2"),
            "--nproc 2");
  EXPECT_EQ(translate("deepspeed -H absent --include a:0@b:0 pretrain_gpt.py", "--world-size 2"),
            "--nproc 2");
}

TEST_F(RunTest, SetReplacesALengthOrDataGivenInAnotherWay) {
  EXPECT_EQ(translate("python pretrain_gpt.py --train-samples 900 --lr-warmup-samples 1_001 "
                      "--global-batch-size 64",
                      "--set '--train-iters 2 --global-batch-size 10'"),
            "--nproc 1 --lr-warmup-iters 101 --overrides --train-iters 2 --global-batch-size 10");
  EXPECT_EQ(translate("python pretrain_gpt.py --global-batch-size 4 --lr-decay-iters 9",
                      "--set '--train-samples 8'"),
            "--nproc 1 --global-batch-size 4 --lr-decay-samples 36 --overrides --train-samples 8");
  EXPECT_EQ(translate("HOME=/home/me python pretrain_gpt.py --train-data-path a --valid-data b",
                      "--set '--data-path ~/set'"),
            "--nproc 1 --overrides --data-path /home/me/set");
}

TEST_F(RunTest, TakesAShellBeforeTheScriptAndWarnsOfOptionsAfterIt) {
  EXPECT_EQ(translate("python pretrain_gpt.py", "bash"), "--nproc 1");
  EXPECT_TRUE(
      mentions(work_.run("bevatron run --dry-run job.sh --set x").err, {"goes to the script"}));
}

TEST_F(RunTest, APlanSubmitsNoJob) {
  install("bin/sbatch", "#!/bin/bash\ntouch submitted\n");
  EXPECT_TRUE(mentions(run("sbatch inner.sh", "--plan").err, {"the batch script itself"}));
  EXPECT_FALSE(std::filesystem::exists(work_ / "submitted"));
}

TEST_F(RunTest, SetAndUnsetEditTheFlags) {
  constexpr std::string_view kScript =
      "torchrun --nproc_per_node 8 pretrain_gpt.py --lr 1 --layernorm-epsilon=2 --fp16 --lr 3 "
      "--data-path 1 a 2 b --vendor_flag x --swiglu";
  EXPECT_EQ(translate(kScript,
                      "--set '--lr 4 --norm_epsilon 5 --bf16' --unset '--data-path --vendor-flag' "
                      "--set \"--world-size 2 --save 'my runs'\""),
            "--nproc 2 --swiglu --overrides --lr 4 --norm_epsilon 5 --bf16 --save 'my runs'");
  EXPECT_TRUE(mentions(run(kScript, "--dry-run --unset --sgd-momentum").err, {"no such flag"}));
  for (const char* options : {"--set 'lr 4'", "--set \"--save 'a\"", "--world-size 0", "--json",
                              "--lr 4", "--plan --dry-run"}) {
    EXPECT_EQ(run(kScript, options).status, 2) << options;
  }
}

TEST_F(RunTest, SetWinsOverDeepSpeedsFile) {
  work_.write("ds.json", R"({"fp16": {"enabled": true, "initial_scale_power": 4}})");
  constexpr std::string_view kScript =
      "deepspeed pretrain_gpt.py $FLAGS --deepspeed --deepspeed_config ds.json "
      "--initial-loss-scale 64";
  run(kScript, "--set '--metrics-file file.jsonl'");
  run(kScript, "--set '--metrics-file set.jsonl --initial-loss-scale 32'");
  EXPECT_EQ(work_.metrics("file").steps.at(0).at("loss_scale"), 16);
  EXPECT_EQ(work_.metrics("set").steps.at(0).at("loss_scale"), 32);
}

TEST_F(RunTest, TorchrunTrainsAndNamesTheFileThatItReplaces) {
  work_.write("pretrain_gpt.py", "raise SystemExit(9)");
  const Outcome outcome = expect_trains(
      "set -eu\ncommand=\"torchrun --nproc_per_node 2 pretrain_gpt.py\n $FLAGS\"\neval $command");
  EXPECT_TRUE(mentions(outcome.err, {"2 ranks in place of pretrain_gpt.py", "no effect"}));
}

TEST_F(RunTest, NodesOfTorchrunFormOneJob) {
  const ReservedPort port;
  const std::string script = fmt::format(
      "for node in 0 1; do torchrun --nnodes 2 --node_rank $node --nproc_per_node 2 "
      "--master_addr 127.0.0.1 --master_port {} pretrain_gpt.py $FLAGS & done",
      port.number());
  EXPECT_TRUE(mentions(expect_trains(script).err, {"4 ranks"}));
  EXPECT_TRUE(mentions(expect_trains(script, "--world-size 1").err, {"1 rank "}));
}

TEST_F(RunTest, LendsASecretToContainersThatShareNoHome) {
  install("bin/srun", fmt::format("#!/bin/bash\nshift 2\n{}", kSrun));
  const ReservedPort port;
  expect_trains(
      "export SLURM_JOB_ID=7\nsrun --container-image x -n 2 sh -c \"HOME=\\$(mktemp -d -p .) "
      "python "
      "pretrain_gpt.py $FLAGS --dist-url tcp://localhost:" +
      std::to_string(port.number()) + "\"");
}

TEST_F(RunTest, FollowsSrunToItsTasks) {
  install("bin/srun", kSrun);
  constexpr std::string_view kScript = "srun -n 2 sh -c \"python -u pretrain_gpt.py $FLAGS; true\"";
  // The second time, the tasks cannot see the session's folder, as on another host.
  for (const std::string_view setting : {"", "export ELSEWHERE=1 BEVATRON_SESSIONS=$TMPDIR\n"}) {
    const std::string script = fmt::format("{}{}", setting, kScript);
    expect_trains(script);
    EXPECT_EQ(run(script + "\ntrue", "--set '--lr x'").status, 2) << setting;
  }
  EXPECT_TRUE(mentions(contents_of(work_ / "slurm.log"), {"training on 2 ranks"}));
}

TEST_F(RunTest, RehearsesABatchScriptWithoutSlurm) {
  EXPECT_EQ(translate("#SBATCH --nodes=4 # of them\n#SBATCH --gres gpu:a100:2\nset -eu\n"
                      "head=$(scontrol show hostnames $SLURM_JOB_NODELIST)\n"
                      "srun bash -c 'torchrun --nnodes $SLURM_NNODES --node_rank $SLURM_NODEID "
                      "--nproc_per_node $SLURM_GPUS_ON_NODE pretrain_gpt.py --save '$head"),
            "--nproc 8 --save localhost");
  EXPECT_EQ(translate("srun -l sh -c 'python pretrain_gpt.py --pipeline-model-parallel-size 3'"),
            "--nproc 3 --pipeline-model-parallel-size 3");
}

TEST_F(RunTest, WorksInsideAndAroundMpirun) {
  const ReservedPort port;
  const std::string task = fmt::format(
      "case $OMPI_COMM_WORLD_LOCAL_RANK in [01]) python3 pretrain_gpt.py $FLAGS "
      "--tensor-model-parallel-size 2 --rank $OMPI_COMM_WORLD_RANK "
      "--world_size $OMPI_COMM_WORLD_SIZE --dist_url tcp://127.0.0.1:{};; esac",
      port.number());
  EXPECT_TRUE(mentions(expect_trains(task).err, {"expects mpirun", "2 ranks"}));
  if (work_.run("mpirun --version | grep 'Open MPI'").status != 0) GTEST_SKIP() << "needs Open MPI";

  const std::string mpirun = "mpirun --allow-run-as-root --oversubscribe -np 2";
  expect_trains(mpirun + " python pretrain_gpt.py $FLAGS");
  work_.write("task.sh", task);
  const Outcome outcome = work_.run(fmt::format(
      "FLAGS='{}' {} bevatron run --set '--metrics-file mpi.jsonl' task.sh", kFlags, mpirun));
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  expect_same_training(work_.metrics("mpi"), work_.metrics("direct"), 1e-4);
}

TEST_F(RunTest, OtherCallsReachTheRealPythonEvenAfterActivation) {
  install("env/python", "#!/bin/bash\necho \"real $*\"; exit 7\n");
  const Outcome outcome = expect_trains(
      "main() {\n export PATH=$PWD/env:$PATH\n python -c pretrain_gpt.py\n echo \"status $?\"\n"
      " python tools/prepare.py pretrain_gpt.py\n python pretrain_gpt.py $FLAGS\n}\nmain");
  EXPECT_TRUE(mentions(outcome.out, {"real -c pretrain_gpt.py\nstatus 7\nreal tools/prepare.py"}));
}

TEST_F(RunTest, ErrorsAndStatusReachTheUserWhateverTheScriptDoes) {
  for (const char* ending : {"&>> log; true", "2>&1 | cat > log", "&> log &", "2> log || exit 9"}) {
    const Outcome outcome = run(fmt::format("python pretrain_gpt.py $FLAGS --lr x {}", ending));
    EXPECT_EQ(outcome.status, 2) << ending;
    EXPECT_TRUE(mentions(outcome.err, {"error: --lr x"})) << ending;
    EXPECT_TRUE(mentions(contents_of(work_ / "log"), {"error: --lr x"})) << ending;
  }
  const Outcome outcome =
      expect_trains("python pretrain_gpt.py $FLAGS --async-save &> log; exit 3");
  EXPECT_TRUE(mentions(outcome.err, {"warning: --async-save", "sends the log to", "status 3"}));
}

TEST_F(RunTest, AScriptThatTrainsNothingFails) {
  install("bin/python", "#!/bin/bash\n");
  Outcome outcome = run("DATA=\"<your data>\"\npython my_gpt.py");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(mentions(outcome.err, {"no entry point", "<your data>", "my_gpt.py"}));
  EXPECT_EQ(translate("python my_gpt.py --lr 1", "--entry-point my_gpt.py"), "--nproc 1 --lr 1");
  EXPECT_EQ(run("#!/bin/bash -e\n(exit 4)\npython pretrain_gpt.py").status, 4);
  outcome = run("torchrun --nproc_per_node $UNSET --nnodes 1 pretrain_gpt.py 2>/dev/null");
  EXPECT_EQ(outcome.status, 2);
  EXPECT_TRUE(mentions(outcome.err, {"--nproc_per_node", "unset"}));
}

TEST_F(RunTest, TakesWindowsScriptsAndPathsWithSpaces) {
  create_folder(work_ / "mes données");
  work_.write("mes données/rate.sh", "RATE=0.5\r\n");
  work_.write("mes données/set.idx", "");
  work_.write("mes données/mon job.sh",
              "\xEF\xBB\xBF#!/bin/bash\r\nset -e\r\n\r\ncd \"$(dirname \"${BASH_SOURCE[0]}\")\"\r\n"
              ". ./rate.sh\r\npython $PWD/pretrain_gpt.py --lr $RATE \\\r\n"
              "  --data-path 1 $PWD/set --save $PWD/out --seed \"$1\"\r");
  const Outcome outcome =
      work_.run("bevatron run --dry-run --set '--load here' 'mes données/mon job.sh' -h");
  EXPECT_EQ(outcome.out,
            fmt::format("bevatron train --nproc 1 --lr 0.5 --data-path 1 '{0}/mes données/set' "
                        "--save '{0}/mes données/out' --seed -h --overrides --load {0}/here\n",
                        std::filesystem::canonical(work_.path()).string()))
      << outcome.err;
}

TEST_F(RunTest, PlansAloneOnStandardOutputAndStopsTheScript) {
  constexpr std::string_view kScript =
      "echo noise; export OMP_NUM_THREADS=1\ntorchrun --nproc_per_node 2 pretrain_gpt.py $FLAGS "
      "--tensor-model-parallel-size 4 --device cpu &> log\ntouch after";
  const Outcome plan = run(kScript, "--plan --json --unset --threads");
  EXPECT_EQ(plan.status, 0) << plan.err;
  EXPECT_TRUE(plan.out.starts_with('{') && plan.out.ends_with("}\n")) << plan.out;
  EXPECT_TRUE(mentions(plan.out, {"torchrun starts 2 ranks", "plan is for 4", "OMP_NUM_THREADS"}));
  EXPECT_FALSE(std::filesystem::exists(work_ / "after"));

  const Outcome refused = run(kScript, "--plan --set '--lr x'");
  EXPECT_EQ(refused.status, 2);
  EXPECT_TRUE(mentions(refused.err, {"--lr x"}));
  const Outcome training = run(kScript);
  EXPECT_EQ(training.status, 2);
  EXPECT_TRUE(mentions(training.err, {"torchrun starts 2 ranks", "multiple of 4", "--world-size"}));
}

TEST_F(RunTest, CountsTheRanksThatExpertsNeed) {
  const std::string experts = "--num-experts 4 --expert-model-parallel-size 4";
  EXPECT_EQ(translate("srun python pretrain_gpt.py " + experts), "--nproc 4 " + experts);

  const std::string script = "torchrun --nproc_per_node 2 pretrain_gpt.py $FLAGS " + experts;
  const Outcome plan = run(script, "--plan --json");
  EXPECT_EQ(plan.status, 0) << plan.err;
  EXPECT_TRUE(mentions(plan.out, {"torchrun starts 2 ranks", "plan is for 4"}));
  const Outcome training = run(script);
  EXPECT_EQ(training.status, 2);
  EXPECT_TRUE(mentions(training.err,
                       {"--expert-model-parallel-size 4 needs a multiple of 4", "--world-size"}));
}

TEST_F(RunTest, ASignalSavesAndAKillLeavesNoTrainer) {
  constexpr std::string_view kScript =
      "torchrun --nproc_per_node 2 pretrain_gpt.py $FLAGS --train-iters 100000 --save saved "
      "--load saved --save-interval 100000 2>&1 | cat";
  Process stopped(command(kScript, ""), work_.path());
  ASSERT_TRUE(stopped.wait_for_output("lm loss"));
  ::kill(stopped.id(), SIGTERM);
  const Outcome outcome = stopped.finish();
  EXPECT_EQ(outcome.status, 0);
  constexpr std::string_view kNotice = "asked to stop: ";
  EXPECT_TRUE(mentions(outcome.out, {kNotice}));
  EXPECT_EQ(outcome.out.find(kNotice), outcome.out.rfind(kNotice));
  EXPECT_EQ(work_.run("bevatron inspect saved").status, 0);

  Process killed(command(kScript, ""), work_.path());
  ASSERT_TRUE(killed.wait_for_output("lm loss"));
  ::kill(killed.id(), SIGKILL);
  // The trainer holds this lock for as long as it lives.
  EXPECT_EQ(work_.run("flock --wait 60 saved/.bevatron-lock true").status, 0);
}

TEST_F(RunTest, APlaceholderInAPathIsRefusedUnlessItExists) {
  const std::string saving = "--train-iters 1 --save-interval 1 ";
  for (const std::string& line :
       {Workspace::command("traps", saving + "--save '<some dir>'"),
        Workspace::command("traps", saving + "--tensorboard-dir '<some dir>/x'"),
        std::string("bevatron convert --load x --to hf --save '<some dir>/x'"),
        std::string("bevatron preprocess --input x --output-prefix '<some dir>'")}) {
    const Outcome outcome = work_.run(line);
    EXPECT_EQ(outcome.status, 2) << line;
    EXPECT_TRUE(mentions(outcome.err, {"placeholder <some dir>"}));
    EXPECT_FALSE(std::filesystem::exists(work_ / "<some dir>"));
  }
  for (const std::string name : {"<YOUR_DIR_1>", "${CKPT}", "$CKPT", "$(pwd)", "~"}) {
    const Outcome outcome =
        work_.run(Workspace::command("traps", fmt::format("{}--save '{}/x'", saving, name)));
    EXPECT_TRUE(mentions(outcome.err, {"placeholder " + name}));
    EXPECT_FALSE(std::filesystem::exists(work_ / name));
  }
  create_folder(work_ / "<some dir>");
  EXPECT_EQ(work_.succeed(Workspace::command("traps", saving + "--save '<some dir>/x'")).err, "");
}

}  // namespace
}  // namespace bevatron::test
