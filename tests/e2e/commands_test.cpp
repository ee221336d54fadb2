#include <algorithm>

#include "config/command_lines.h"
#include "support/process.h"

namespace bevatron {
namespace {

using test::mentions;

class Commands : public ::testing::Test {
 protected:
  /// Runs a command that must end with `status`, and must explain any other than 0.
  test::Outcome run(const std::string& command, int status = 0) const {
    test::Outcome outcome = test::run(command, folder.path());
    EXPECT_EQ(outcome.status, status) << command << "\n" << outcome.err;
    if (status != 0) EXPECT_TRUE(mentions(outcome.err, {"error: "}));
    return outcome;
  }

  /// Makes the data set "data_text_document": 30 documents of "abc" and the end token.
  void preprocess() const {
    std::string lines;
    for (int line = 0; line < 30; ++line) lines += "{\"text\": \"abc\"}\n";
    folder.write("input.jsonl", lines);
    run("bevatron preprocess --input input.jsonl --output-prefix data --append-eod --workers 2 "
        "--tokenizer-type ByteTokenizer --dataset-impl mmap");
  }

  test::TempFolder folder;
  const std::string batches =
      "bevatron batches --data-path data_text_document --tokenizer-type ByteTokenizer --split 1 "
      "--seq-length 4 --micro-batch-size 1 ";
};

TEST_F(Commands, PrintHelpAndTheVersion) {
  EXPECT_TRUE(run("bevatron --version").out.starts_with("bevatron 0."));
  EXPECT_TRUE(mentions(run("bevatron --help").out, {"preprocess", "selftest"}));
  EXPECT_TRUE(mentions(run("bevatron train --bad --help").out, {"--num-layers N"}));
  EXPECT_FALSE(mentions(run("bevatron train --help").out, {"--adam-eps"}));
  EXPECT_TRUE(mentions(run("bevatron train --help-all").out, {"Examples:", "--adam-eps"}));
  EXPECT_EQ(run("bevatron help convert").out, run("bevatron convert -h").out);
}

TEST_F(Commands, ExitWithTwoOnBadFlags) {
  EXPECT_TRUE(mentions(run("bevatron", 2).err, {"Usage"}));
  EXPECT_TRUE(mentions(run("bevatron trian", 2).err, {"did you mean train?"}));
  EXPECT_TRUE(mentions(run("bevatron --lr 1", 2).err, {"a command must come before --lr"}));
  const test::Outcome outcome = run("bevatron preprocess --inptu a --workers 0", 2);
  EXPECT_TRUE(mentions(outcome.err, {"--input?", "--workers 0", "--output-prefix is missing"}));
  EXPECT_EQ(outcome.out, "");
  EXPECT_TRUE(mentions(run("bevatron inspect a b", 2).err, {"one PATH"}));
  EXPECT_TRUE(mentions(run("bevatron convert --to onnx", 2).err, {"onnx", "--save", "--load"}));
}

TEST_F(Commands, ExitWithOneOnMissingFiles) {
  EXPECT_TRUE(mentions(run("bevatron inspect absent", 1).err, {"absent does not exist"}));
  EXPECT_TRUE(mentions(run(batches + "--train-iters 1", 1).err, {"data_text_document"}));
  EXPECT_TRUE(
      mentions(run("bevatron convert --load absent --save out --to hf", 1).err, {"absent"}));
  EXPECT_TRUE(mentions(
      run("bevatron preprocess --input a --output-prefix b --vocab-file v.json --merge-file m", 1)
          .err,
      {"v.json"}));
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
}

TEST_F(Commands, InspectDescribesAndVerifiesADataSet) {
  preprocess();
  EXPECT_TRUE(mentions(run("bevatron inspect data_text_document.idx").out,
                       {"documents   30", "tokens      120"}));
  EXPECT_TRUE(mentions(run("bevatron inspect --json data_text_document").out,
                       {R"("documents":30,)", R"("largest_id":256})"}));
  EXPECT_TRUE(
      mentions(run("bevatron inspect data_text_document --vocab-size 200", 1).err, {"256"}));
  std::filesystem::resize_file(folder / "data_text_document.bin", 10);
  EXPECT_TRUE(mentions(run("bevatron inspect data_text_document", 1).err, {".bin"}));
}

TEST_F(Commands, BatchesShowsTextWithItsLossMask) {
  preprocess();
  const std::string text = run(batches + "--train-iters 5 --world-size 2 --eod-mask-loss").out;
  EXPECT_TRUE(text.starts_with("iteration 1: 2 samples of 4 tokens\n")) << text;
  EXPECT_TRUE(text.ends_with("  sample 1 (microbatch 0, rank 1): \"abc\" <eod> [no loss: \"a\"]\n"))
      << text;
}

TEST_F(Commands, BatchesStartsAtTheSavedIterationOnlyOnRequest) {
  preprocess();
  const std::string command = batches + "--train-iters 5 --json --count 1 --load saved";
  run("bevatron train --data-path data_text_document --tokenizer-type ByteTokenizer --split 1 "
      "--seq-length 4 --max-position-embeddings 4 --micro-batch-size 1 --num-layers 1 "
      "--hidden-size 8 --num-attention-heads 1 --lr 0.01 --train-iters 5 --eval-iters 0 "
      "--exit-interval 2 --save saved --save-interval 2");
  EXPECT_TRUE(run(command).out.starts_with(R"({"iteration":1,)"));
  EXPECT_TRUE(run(command + " --resumed").out.starts_with(R"({"iteration":3,)"));
}

TEST_F(Commands, BatchesFollowsTheRampAndTheCurriculum) {
  preprocess();
  folder.write("ds.json", R"({"curriculum_learning": {"enabled": true, "min_difficulty": 2,
      "max_difficulty": 4, "schedule_type": "fixed_discrete",
      "schedule_config": {"difficulty": [2, 4], "max_step": [1]}}})");
  const std::string command = batches +
                              "--json --train-samples 5 --global-batch-size 2 --rampup-batch-size "
                              "1 1 1 --deepspeed --deepspeed_config ds.json";
  const std::string lines = run(command).out;
  EXPECT_EQ(std::ranges::count(lines, '\n'), 3);
  EXPECT_TRUE(mentions(lines, {R"("iteration":2,"tokens":[[97,98,99,256],[97,98,99,256]],)"}));
  EXPECT_EQ(run(command + " --count 1").out,
            R"({"iteration":1,"tokens":[[97,98]],"labels":[[98,99]],"loss_mask":[[1,1]],)"
            R"("position_ids":[[0,1]]})"
            "\n");
}

TEST_F(Commands, EndQuietlyWhenTheReaderLeavesAndLoudlyWhenTheDiskIsFull) {
  preprocess();
  const test::Outcome cut =
      run("(" + batches + "--json --train-iters 100_000; echo $? > status) | head -n 1");
  EXPECT_EQ(cut.err.find("error"), std::string::npos) << cut.err;
  EXPECT_EQ(test::contents_of(folder / "status"), "0\n");
  EXPECT_TRUE(mentions(run("bevatron --help > /dev/full", 1).err, {"standard output"}));
}

TEST_F(Commands, ConvertWritesWhatInspectReads) {
  test::save_run(test::small_run(""), folder / "run", 3);
  run("bevatron convert --load run --save hf --to hf --bf16");
  EXPECT_TRUE(std::filesystem::exists(folder / "hf/config.json"));
  EXPECT_TRUE(mentions(run("bevatron inspect hf --json").out, {"bf16", "embedding.words.weight"}));
  run("bevatron convert --load hf --save megatron --to megatron --tensor-model-parallel-size 2");
  EXPECT_TRUE(mentions(run("ls megatron/*/").out, {"mp_rank_01"}));
}

TEST_F(Commands, InspectReportsDamageThatAnOlderCheckpointWouldHide) {
  for (const int64_t iteration : {1, 2})
    test::save_run(test::small_run(""), folder / "run", iteration);
  EXPECT_TRUE(mentions(run("bevatron inspect run").out, {"iter_0000002"}));
  run("truncate -s 100 run/iter_0000002/*.safetensors");
  EXPECT_TRUE(mentions(run("bevatron inspect run", 1).err, {"iter_0000002"}));
}

}  // namespace
}  // namespace bevatron
