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
        "MEGATRON_PATH=$PWD/code; [[ -d $MEGATRON_PATH ]]; pushd \"$MEGATRON_PATH\"",
        "E=absent; source $E/bin/activate; . ~/absent/conda.sh; echo A=1 | . /dev/stdin",
        "PATH=/usr/bin:/bin; module load cuda; micromamba activate absent",
        "[ -x env/bin/python ]"}) {
    expect_ranks(test + "\npython pretrain_gpt.py", 1);
  }
  EXPECT_TRUE(everything().empty());
}

TEST_F(ScriptHabits, OtherTestsAndTheShellsStateStayTrue) {
  const Outcome outcome =
      run("[ -f data.py ] || [ -d megatron-lm-checkpoints ] || [[ -e megatron/out ]] || cd out ||\n"
          "  echo \"absent $?\"\n"
          ". absent/activate; source absent/settings.sh || echo unread\n"
          "[[ ab =~ a(.) ]]; : ${PWD}/last; echo \"$_\" ${BASH_REMATCH[1]}\n"
          "false | true; echo \"pipe ${PIPESTATUS[*]}\"\n"
          "cat <<'END'\n[[ -f pretrain_gpt.py ]]\nEND\n"
          "(set -x; [ -n traced ]; echo shown) 2>&1 | grep -c _bevatron_test\n"
          "touch pretrain_gpt.py; mkdir sub; cd sub; [ -f pretrain_gpt.py ] || echo searching",
          "");
  EXPECT_TRUE(mentions(outcome.out, {"absent 1\nunread\n", "/last b\npipe 1 0\n",
                                     "\n[[ -f pretrain_gpt.py ]]\n0\nsearching\n"}));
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

TEST_F(ScriptHabits, APlanLeavesTheFolderAsItWas) {
  for (const char* name : {"ds.json", "my log", "errors", "stop", "edited", "old/weights", "moved",
                           "copy", "history", "lines", "both", "old/copy"}) {
    install(name, name);
  }
  const auto before = everything();
  const Outcome outcome =
      run("set -e; OUT=runs/a; LOG='my log'; mkdir -p $OUT/board old; touch $OUT/mark history\n"
          "echo 'a\nb' > lines; B=both; echo >& $B\n"
          "cat > ds.json <<END\n{\"train_batch_size\": 6}\nEND\n"
          "rm -f stop; echo new > stop; rm -rf old; sed -i s/e/E/ edited; cp $0 copy; cp copy old\n"
          "cp $0 $OUT; mv moved $OUT; echo x >> ./$OUT/../a/notes; : >> history\n"
          "python pretrain_gpt.py $FLAGS --deepspeed --deepspeed_config ds.json 2>errors | tee "
          "\"$LOG\"",
          "--plan");
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_TRUE(mentions(outcome.out, {"6 samples of 8 tokens"}));
  EXPECT_TRUE(mentions(outcome.err, {"a plan leaves old as it is"}));
  EXPECT_EQ(everything(), before);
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
