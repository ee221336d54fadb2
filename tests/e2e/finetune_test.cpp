#include <algorithm>

#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

/// Eleven records of many lengths, so that batches of four leave three over.
class Finetune : public ::testing::Test {
 protected:
  Finetune() {
    std::string records;
    for (size_t number = 0; number < 11; ++number) {
      records += record(std::string(1 + number * 5 % 7, static_cast<char>('a' + number)),
                        std::string(1 + number, static_cast<char>('A' + number)));
    }
    work.write("train.json", records);
    work.write("valid.json", record("ab", "CD") + record("c", "EEEEE") + record("d", "F"));
  }

  static std::string record(std::string_view prompt, std::string_view answer) {
    return fmt::format("{{\"prompt\": \"{}\", \"completion\": \"{}\"}}\n", prompt, answer);
  }

  static std::string flags(std::string_view more) {
    return fmt::format(
        "--dataset LLama-SFT --train-data train.json --valid-data valid.json --sft-template plain "
        "--tokenizer-type ByteTokenizer --num-layers 2 --hidden-size 32 --ffn-hidden-size 48 "
        "--num-attention-heads 4 --seq-length 40 --micro-batch-size 1 --global-batch-size 4 "
        "--epochs 2 --keep-last --lr 0.003 --threads 1 {} {}",
        kLlama, more);
  }

  Outcome succeed(const std::string& command) const {
    Outcome outcome = work.run("bevatron " + command);
    EXPECT_EQ(outcome.status, 0) << command << "\n" << outcome.out << outcome.err;
    return outcome;
  }

  Metrics train(std::string_view name, std::string_view more) const {
    succeed(fmt::format("train {} --metrics-file {}.jsonl", flags(more), name));
    return work.metrics(name);
  }

  std::string failure(std::string_view more, int status = 2) const {
    const Outcome outcome = work.run("bevatron train " + flags(more));
    EXPECT_EQ(outcome.status, status) << more << "\n" << outcome.out << outcome.err;
    return outcome.err;
  }

  const Workspace work;
};

TEST_F(Finetune, EachEpochIsValidatedAndSavedAndOnlyRealTokensCount) {
  const Metrics run = train("run", "--save out");
  EXPECT_EQ(run.column("consumed_samples"), (std::vector<double>{4, 8, 11, 15, 19, 22}));
  constexpr int kPromptTokens = 41;
  constexpr int kAnswerTokens = 66;
  EXPECT_EQ(run.steps.back().at("consumed_tokens"), 2 * (kPromptTokens + kAnswerTokens));
  ASSERT_EQ(run.validations.size(), 2);
  EXPECT_EQ(run.validations[0].at("iteration"), 3);
  EXPECT_TRUE(std::filesystem::exists(work / "out/iter_0000003"));

  const Outcome eval = succeed("eval --load out --dataset LLama-SFT --valid-data valid.json");
  EXPECT_TRUE(mentions(eval.out, {"tokens: 11"}));
  EXPECT_NEAR(std::stod(eval.out.substr(6)), run.validations[1].at("valid_loss"), 1e-5);
}

TEST_F(Finetune, AMixtureHasTheSameMicrobatchesOnAnyLayout) {
  const std::string mixture =
      "--num-experts 4 --micro-batch-size 2 --moe-aux-loss-coeff 0.1 "
      "--moe-expert-capacity-factor 1 --hidden-dropout 0.1 ";
  expect_same_training(train("two", mixture + "--nproc 2 --expert-model-parallel-size 2"),
                       train("one", mixture), 1e-4);
  const std::string batches = "batches " + flags(mixture);
  EXPECT_EQ(succeed(batches + " --json --world-size 2").out, succeed(batches + " --json").out);
  EXPECT_TRUE(mentions(succeed(batches + " --world-size 2").out, {"(microbatch 0, rank 1)"}));
}

TEST_F(Finetune, AResumeInMidEpochIsExact) {
  const std::string common = "--fp16 --initial-loss-scale 256 --eval-interval 2 --eval-iters 1 ";
  const Metrics whole = train("whole", common);
  for (int part = 0; part < 3; ++part) {
    train("parts", common + "--save out --load out --exit-interval 2");
  }
  Metrics parts = work.metrics("parts");
  parts.validations.push_back(train("end", common + "--load out").validations.at(0));
  expect_same_training(parts, whole, 0);
}

TEST_F(Finetune, AResumeOnAnotherLayoutKeepsTheOrder) {
  const Metrics whole = train("whole", "--nproc 2");
  train("parts", "--nproc 2 --save out --exit-interval 2");
  expect_same_training(train("parts", "--load out"), whole, 1e-4);
}

TEST_F(Finetune, AResumeThatCouldNotBeExactIsRefused) {
  train("first", "--save out --exit-interval 2");
  EXPECT_TRUE(mentions(failure("--load out --global-batch-size 2"),
                       {"--global-batch-size 4, not 2", "--finetune"}));
  EXPECT_TRUE(mentions(failure("--load out --sft-template llama2"), {"11 training records"}));
  work.train("text", "--save text --save-interval 8");
  const Outcome outcome = work.run(
      "bevatron train --load text --dataset LLama-SFT --train-data train.json --sft-template plain "
      "--epochs 1 --micro-batch-size 1 --lr 0.1");
  EXPECT_TRUE(mentions(outcome.err, {"not trained on instructions", "--finetune"}));
}

// The last batch of each epoch has a microbatch with no record at all.
TEST_F(Finetune, TensorAndPipelineParallelismChangeNothing) {
  const Metrics alone = train("alone", "");
  expect_same_training(train("tp", "--nproc 2 --tensor-model-parallel-size 2"), alone, 1e-4);
  expect_same_training(train("all",
                             "--nproc 4 --tensor-model-parallel-size 2 --sequence-parallel "
                             "--pipeline-model-parallel-size 2"),
                       alone, 1e-4);
}

TEST_F(Finetune, DataParallelRanksMayRunOutOfRecords) {
  work.write("six.json", record("a", "B") + record("cc", "D") + record("e", "FFF") +
                             record("g", "HH") + record("iii", "J") + record("k", "LLLL"));
  const std::string common = "--train-data six.json ";
  expect_same_training(train("dp", common + "--nproc 2 --use-distributed-optimizer"),
                       train("alone", common), 1e-4);
}

TEST_F(Finetune, AShortBatchIsAMeanOverTheMicrobatchesThatItHas) {
  const std::string common = "--train-data valid.json --hidden-dropout 0 --attention-dropout 0 ";
  const Metrics full = train("full", common + "--global-batch-size 3");
  const Metrics short_batch = train("short", common + "--global-batch-size 8");
  for (size_t step = 0; step < 2; ++step) {
    EXPECT_NEAR(short_batch.steps.at(step).at("grad_norm") / full.steps.at(step).at("grad_norm"), 1,
                1e-5);
  }
}

TEST_F(Finetune, ThePerTokenGradientDoesNotDependOnTheMicroBatch) {
  work.write("two.json", record("a", "B") + record("c", std::string(31, 'D')));
  const std::string common = "--train-data two.json --global-batch-size 2 --epochs 4 ";
  const std::string per_token = common + "--calculate-per-token-loss ";
  const Metrics together = train("together", per_token + "--micro-batch-size 2");
  expect_same_training(train("apart", per_token), together, 1e-5);
  const double means =
      train("means", common + "--no-calculate-per-token-loss").steps.at(0).at("grad_norm");
  EXPECT_GT(std::abs(means / together.steps.at(0).at("grad_norm") - 1), 0.05);
}

TEST_F(Finetune, GenerateAnswersInTheSavedFormatAndStopsAtItsEnd) {
  work.write("mine.json", R"({"user": "<{content}>", "generation_prompt": "=", "end": "."})");
  train("run",
        "--train-data valid.json --sft-template mine.json --epochs 60 --lr 0.01 --save out "
        "--keep-last-checkpoints 1 --hidden-dropout 0 --attention-dropout 0");
  std::filesystem::remove(work / "mine.json");
  succeed("convert --load out --save hf --to hf");
  succeed("convert --load out --save megatron --to megatron");
  for (const char* folder : {"out", "hf", "megatron"}) {
    const Outcome answer = succeed(fmt::format(
        "generate --load {} --tokenizer-type ByteTokenizer --prompt ab --temperature 0", folder));
    EXPECT_EQ(answer.out, "CD\n");
    EXPECT_TRUE(mentions(answer.err, {"chat format: mine (saved with the checkpoint)"}));
  }
  const std::string raw = "generate --load out --sft-template none --temperature 0 --tokens 3 ";
  EXPECT_EQ(succeed(raw + "--prompt '<ab>='").out, "<ab>=CD.\n");
  EXPECT_TRUE(mentions(work.run("bevatron " + raw + "--prompt a --system-prompt b").err,
                       {"--system-prompt needs a chat format"}));
}

TEST_F(Finetune, ExtraRowsAreAddedAlikeOnAnyLayout) {
  train("base", "--save base");
  const std::string grow = "--load base --finetune --extra-vocab-size 200 ";
  expect_same_training(train("tp", grow + "--nproc 2 --tensor-model-parallel-size 2"),
                       train("alone", grow + "--save grown"), 1e-4);
  EXPECT_TRUE(mentions(succeed("inspect grown").out, {"vocabulary  457", "chat format plain"}));
  EXPECT_TRUE(
      mentions(succeed("train " + flags("--load grown --finetune --extra-vocab-size 1")).err,
               {"asks for 258 ids", "has 457"}));
}

TEST_F(Finetune, BatchesMarksTheTrainedPart) {
  const std::string out = succeed("batches " + flags("--part valid")).out;
  EXPECT_TRUE(mentions(out, {"12 tokens in a batch of 3", R"( "ab" [trained: "CD" <eod>])"}));
  const std::string json = succeed("batches " + flags("--json")).out;
  EXPECT_EQ(std::ranges::count(json, '\n'), 6);
  EXPECT_EQ(json.find("[]"), json.npos);
}

TEST_F(Finetune, DroppedRecordsAreReportedAndNoneLeftIsAnError) {
  work.write("odd.json", record("a", "") + record("", "C") + record("d", std::string(50, 'E')));
  const Outcome outcome = succeed("train " + flags("--train-data odd.json"));
  EXPECT_TRUE(mentions(outcome.out, {"training records: 1 of 3 kept"}));
  EXPECT_TRUE(mentions(
      outcome.err, {"dropped 1 of more than 40 tokens", "--max-padding-length 52",
                    "empty answer (the first is odd.json, line 1", "kept 1 with an empty prompt"}));
  EXPECT_TRUE(mentions(failure("--max-padding-length 2 --save never", 1),
                       {"no training records are left of train.json", "dropped 11"}));
  EXPECT_FALSE(std::filesystem::exists(work / "never"));
}

TEST_F(Finetune, FlagsThatCannotBeHonouredAreRefused) {
  EXPECT_TRUE(mentions(failure("--train-iters 3 --eod-mask-loss --lr-warmup-samples 4"),
                       {"--epochs and --train-iters", "--eod-mask-loss does not go",
                        "--lr-warmup-samples does not go with --epochs"}));
  EXPECT_TRUE(mentions(failure("--sft-template vicuna"), {"vicuna is no file", "llama3"}));
  EXPECT_TRUE(mentions(failure("--patch-tokenizer-type LLamaTokenizer --load none --finetune", 1),
                       {"--load none is no folder"}));
  EXPECT_TRUE(mentions(work.failure("--epochs 2", 2), {"give --train-data a file of records"}));
  const std::string tiny =
      "bevatron train --dataset LLama-SFT --train-data valid.json --tokenizer-type ByteTokenizer "
      "--num-layers 1 --hidden-size 8 --num-attention-heads 1 --seq-length 99 --lr 1 --epochs 1 "
      "--micro-batch-size 4 ";
  EXPECT_TRUE(mentions(work.run(tiny).err, {"do not fill a global batch of 4", "--keep-last"}));
  EXPECT_TRUE(mentions(work.run(tiny + "--max-padding-length 101 --max-position-embeddings 99").err,
                       {"sees only 99", "--max-padding-length 100"}));
}

}  // namespace
}  // namespace bevatron::test
