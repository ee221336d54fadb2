// `bevatron run` on scripts that expect a checkout, an environment or tools around them.

#include <fmt/core.h>

#include <map>

#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

class ScriptHabits : public testing::Test {
 protected:
  Outcome run(std::string_view script, std::string_view options) const {
    folder_.write("job.sh", script);
    return test::run(
        fmt::format("export FLAGS='--mock-data --vocab-size 64 --num-layers 1 --hidden-size 8 "
                    "--num-attention-heads 2 --seq-length 8 --max-position-embeddings 8 --lr 0.1 "
                    "--micro-batch-size 1 --train-iters 1 --eval-iters 0 --threads 1' "
                    "CUDA_VISIBLE_DEVICES= PATH=\"$PWD/bin:$PATH\"; bevatron run {} job.sh",
                    options),
        folder_.path());
  }
  void expect_ranks(const std::string& script, int ranks) const {
    const Outcome outcome = run("set -euo pipefail\n" + script + " --lr 1", "--dry-run");
    EXPECT_EQ(outcome.out, fmt::format("bevatron train --nproc {} --lr 1\n", ranks))
        << script << "\n"
        << outcome.err;
  }
  void install(const Path& name, std::string_view text) const {
    create_folder((folder_ / name).parent_path());
    std::filesystem::permissions(folder_.write(name, text), std::filesystem::perms::owner_all);
  }
  std::map<Path, std::string> everything() const {
    std::map<Path, std::string> found;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(folder_.path())) {
      if (entry.path().filename() != "job.sh")
        found[entry] = entry.is_regular_file() ? contents_of(entry) : "";
    }
    return found;
  }

  TempFolder folder_;
};

TEST_F(ScriptHabits, TestsForTheEntryPointOrTheCheckoutPassWithoutAnyFile) {
  for (const std::string test :
       {"[ -f pretrain_gpt.py ]", "P=a/pretrain_gpt.py; if [ ! -f \"$P\" ]; then exit 1; fi",
        "test -r \"$PWD/pretrain_gpt.py\" -a -n x", "[[ -s pretrain_gpt.py && ! -e absent ]]",
        "F=pretrain_gpt.py\nP=\"a b/$F\"\nif [[ ! -f ${P} ]]; then exit 1; fi",
        "[[ -f \"$(dirname \"$0\")/pretrain_gpt.py\" ]]", "bash -ec '[ -e pretrain_gpt.py ]'",
        "[ -d Megatron-LM ]; cd Megatron-LM || exit; [ -f pretrain_gpt.py ]",
        "[ -f pretrain_gpt.py ] || { echo 'absent; go on!' >&2; exit 1; }",
        "if [ -f pretrain_gpt.py ]\nthen\n  :\nelse\n  # Stop.\n  echo absent\n  exit 1\nfi",
        "echo '[ ! -f pretrain_gpt.py ] && exit 1; :' > sub; cd /; . $OLDPWD/sub; cd -; rm sub",
        "MEGATRON_PATH=$PWD/code; [[ -d $MEGATRON_PATH ]]; pushd \"$MEGATRON_PATH\"",
        "E=absent; source $E/bin/activate; . ~/absent/conda.sh; echo A=1 | . /dev/stdin",
        "PATH=/usr/bin:/bin; module load cuda; micromamba activate absent",
        "[[ -f pretrain_gpt.py ]]\nsource absent/bin/activate\nmodule load cuda",
        "echo 'source absent/bin/activate; module load cuda' > sub; source ./sub; rm sub",
        "[ -x env/bin/python ]"}) {
    expect_ranks(test + "\npython pretrain_gpt.py", 1);
  }
  EXPECT_TRUE(everything().empty());
}

TEST_F(ScriptHabits, AScriptThatProvidesForItselfRunsAsUnderPlainBash) {
  install("env/python", "#!/bin/sh\necho \"named $$ $*\"\n");
  const Outcome outcome = run(R"sh(
[ -f data.py ] || [ -d megatron-lm-checkpoints ] || [[ -e megatron/out ]] || cd out || echo "absent $?"
for SAVED in out/megatron out/megatron-345m out/megatron_lm_345m; do
  if [ -d $SAVED ]; then echo resuming; fi
  ([ -d $SAVED ] || exit 3); echo $?
done
MEGATRON_PATH=converted
[ -f job.sh ] || exit; [ -d $MEGATRON_PATH ] || echo converting
[[ -f job.sh && -e env/python ]] || exit; [[ -d $MEGATRON_PATH ]] || echo converting
if [ -d $MEGATRON_PATH ]; then echo 'done already'; exit; fi
if [ ! -f Megatron-LM/pretrain_gpt.py ]; then
  echo cloning
fi
[ -f job.sh ] || exit
is_converted() {
  [ -d $MEGATRON_PATH ]
}
(set -e; is_converted || echo unconverted)
cd Megatron-LM 2>/dev/null || echo cloning
[ -x absent/bin/python ] || echo 'making an environment'
source absent/bin/activate 2>/dev/null || echo 'making an environment'
timeout 9 ls env/python; nice cp env/python env/copy; type -t env/python [ cd rm
env/python serve.py > served & wait; grep -c "named $! serve.py" served
(trap 'echo "failed: $BASH_COMMAND"' ERR; [ -f absent ]; cd absent 2>/dev/null)
f() { trap 'echo returned' RETURN; [ -v 1 ] || echo 'no argument'; trap - RETURN; }; f
[[ ab =~ a(.) ]]; : ${PWD}/last; echo "$_" ${BASH_REMATCH[1]}
false | true; echo "pipe ${PIPESTATUS[*]}"
(set -x; [ -n traced ]; env/python "$(echo shown)" >/dev/null) 2>&1 | grep -c _bevatron_names
cat <<'END'
[[ -f pretrain_gpt.py ]]
END
)sh",
                              "");
  const Outcome plain = test::run("bash job.sh", folder_.path());
  EXPECT_TRUE(mentions(plain.out, {"converting\nconverting\ncloning\n", "\n[[ -f pretrain"}));
  EXPECT_EQ(outcome.out, plain.out);
}

TEST_F(ScriptHabits, PathsAndRunnersLeadToTheShims) {
  const std::pair<const char*, int> launches[] = {
      {"/absent/bin/python3.12 -u pretrain_gpt.py", 1},
      {"V=/absent; ${V}/bin/torchrun --nproc_per_node 2 pretrain_gpt.py", 2},
      {"\"${PY:-./env/bin/python}\" -m torch.distributed.run --nproc_per_node 3 pretrain_gpt.py",
       3},
      {"C=(~/absent/python -u); A=b exec \"${C[@]}\" pretrain_gpt.py", 1},
      {"nohup env A=b /absent/deepspeed --num_gpus 2 pretrain_gpt.py", 2},
      {"go() { $1 pretrain_gpt.py $2 $3; }; go /absent/python", 1},
      {"C='/absent/python pretrain_gpt.py'; eval $C", 1},
      {"/absent/bin/srun -n 4 uv run python pretrain_gpt.py", 4},
      {"uv run --no-sync --python python3.12 torchrun --nproc_per_node 2 pretrain_gpt.py", 2},
      {"uv run pretrain_gpt.py", 1},
      {"uv run -m torch.distributed.run --nproc_per_node 2 pretrain_gpt.py", 2},
      {"uv run nsys profile -f true -o out /absent/python pretrain_gpt.py", 1},
      {"conda run -n python --no-capture-output python pretrain_gpt.py", 1},
      {"numactl --membind=0-3 python3 pretrain_qwen.py", 1},
      {"singularity exec --nv a.sif bash -c 'python pretrain_gpt.py $@' -", 1},
      {"N=$(python -c 'import torch; print(torch.cuda.device_count())')\n"
       "torchrun --nproc_per_node $N pretrain_gpt.py",
       8}};
  for (const auto& [launch, ranks] : launches) expect_ranks(launch, ranks);
}

TEST_F(ScriptHabits, TrainingKeepsItsToolsAndOtherCallsReachTheNamedPrograms) {
  install("env/python", "#!/bin/bash\necho \"named $*\"\n");
  install("bin/uv", "#!/bin/bash\necho \"uv $*\"\n");
  install("bin/numactl", "#!/bin/bash\necho \"bound $1\"; shift; exec \"$@\"\n");
  const Outcome outcome =
      run("set -e; env/python prepare.py; uv run python count.py; E=$PWD/env; cd Megatron-LM\n"
          "uv run numactl -l $E/python pretrain_gpt.py $FLAGS --metrics-file run.jsonl",
          "");
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_TRUE(mentions(outcome.out, {"named prepare.py\nuv run python count.py\nbound -l\n"}));
  EXPECT_TRUE(mentions(contents_of(folder_ / "Megatron-LM/run.jsonl"), {"\"iteration\": 1"}));
}

TEST_F(ScriptHabits, APlanOrDryRunLeavesLogsAndCheckpointsAsTheyWere) {
  for (const char* name : {"my log", "logs/errors", "two\nlines\n", "both", "history",
                           "old/run/latest_checkpointed_iteration.txt"}) {
    install(name, name);
  }
  std::filesystem::create_symlink("logs/errors", folder_ / "errors");
  const auto before = everything();
  for (const char* mode : {"--plan", "--dry-run"}) {
    const Outcome outcome =
        run("set -e; LOG='my log'; B=both; : >& $B; : >> history; rm -rf old; rm -rf old/run/*\n"
            "tee $'two\\nlines\\n'\n"
            "python pretrain_gpt.py $FLAGS 2>errors | tee \"$LOG\"",
            mode);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_TRUE(mentions(outcome.err, {"the rm of old is left out"}));
    EXPECT_EQ(everything(), before) << mode;
  }
}

TEST_F(ScriptHabits, APlanDestroysNothingThatOthersWriteMeanwhile) {
  install("log", "step 1\n");
  install("log.before-plan", "earlier");
  install("notes", "one\n");
  install("base/weights", "tuned");
  // Plain sh stands for another job.
  const Outcome outcome =
      run("echo 'a > notes, b > results' >> shared; : > log\n"
          "sh -c 'for f in log notes results shared; do echo other >> $f; done'\n"
          "mv base backup; mkdir -p base; sh -c 'echo fresh > base/weights'\n"
          "echo '{\"train_batch_size\": 6}' > ds.json\n"
          "python pretrain_gpt.py $FLAGS --deepspeed --deepspeed_config ds.json",
          "--plan");
  EXPECT_TRUE(mentions(outcome.out, {"6 samples of 8 tokens"})) << outcome.err;
  EXPECT_TRUE(mentions(outcome.err, {"log.before-plan-2"}));
  const std::pair<const char*, const char*> files[] = {
      {"log", "other\n"},
      {"log.before-plan", "earlier"},
      {"log.before-plan-2", "step 1\n"},
      {"notes", "one\nother\n"},
      {"results", "other\n"},
      {"backup/weights", "tuned"},
      {"shared", "a > notes, b > results\nother\n"}};
  for (const auto& [name, text] : files) EXPECT_EQ(contents_of(folder_ / name), text);
}

TEST_F(ScriptHabits, ASetBatchReplacesTheScriptsSchedule) {
  EXPECT_EQ(run("python pretrain_gpt.py --step-batch-size-schedule 0:16 2B:32",
                "--dry-run --set '--global-batch-size 2'")
                .out,
            "bevatron train --nproc 1 --overrides --global-batch-size 2\n");
}

TEST_F(ScriptHabits, PaisNamesForPreprocessedTextChangeNothing) {
  const auto loss = [&](std::string_view flags) {
    const std::string out =
        run(fmt::format("python pretrain_qwen.py $FLAGS --log-interval 1 {}", flags), "").out;
    return out.substr(out.find("lm loss:"), 21);
  };
  EXPECT_EQ(loss("--dataset MMAP --train-mode pretrain --max-padding-length 4"), loss(""));
}

}  // namespace
}  // namespace bevatron::test
