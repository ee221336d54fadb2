// The validation loss of each set of a blend, and data that is filled in the middle.

#include <fmt/core.h>

#include <cmath>

#include "base/json.h"
#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

class ValidationSets : public testing::Test {
 protected:
  ValidationSets() {
    std::string text;
    for (int line = 0; line < 300; ++line) text += fmt::format("{}\n\n", line * line * 7919);
    work_.write("numbers.txt", text);
    work_.succeed(
        "bevatron preprocess --input numbers.txt --output-prefix 'a&b' --tokenizer-type "
        "ByteTokenizer --append-eod");
  }

  static constexpr std::string_view kBlend =
      "--data-path 3 data_text_document 1 'a&b_text_document' --train-iters 3 "
      "--micro-batch-size 2 --split 96,4,0";
  Workspace work_;
};

TEST_F(ValidationSets, ABlendsLossIsTheMeanOfItsSetsOnEveryLayout) {
  const Metrics one = work_.train("one", kBlend);
  const MetricsLine& line = one.validations.at(0);
  const double words = line.at("valid_sets/data_text_document");
  const double numbers = line.at("valid_sets/a&b_text_document");
  EXPECT_GT(std::abs(numbers - words), 1e-3);
  EXPECT_NEAR(line.at("valid_loss"), 0.75 * words + 0.25 * numbers, 1e-9);
  for (int run = 0;
       const char* layout :
       {"--tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 2",
        "--context-parallel-size 2"}) {
    expect_same_training(
        work_.train(std::to_string(++run), fmt::format("{} --nproc 4 {}", kBlend, layout)), one,
        1e-4);
  }
  work_.succeed("bevatron report one.jsonl --output page.html");
  EXPECT_TRUE(mentions(contents_of(work_ / "page.html"),
                       {"Validation loss: a&#38;b_text_document", R"("optional1":[[3,)"}));
}

TEST_F(ValidationSets, FullValidationGivesWhatEvalDoesForEachSet) {
  const Outcome outcome = work_.succeed(Workspace::command(
      "run", fmt::format("{} --full-validation --multiple-validation-sets --eval-iters 0 --nproc 2 "
                         "--save out --save-interval 3",
                         kBlend)));
  EXPECT_TRUE(mentions(outcome.out, {" validation-1 loss at iteration 3 | lm loss value"}));
  const MetricsLine line = work_.metrics("run").validations.at(0);
  for (const auto& [field, sets] :
       {std::pair("valid_sets/0", "data_text_document"),
        std::pair("valid_sets/1", "'a&b_text_document'"),
        std::pair("valid_loss", "data_text_document 'a&b_text_document'")}) {
    const Outcome alone = work_.succeed(
        fmt::format("bevatron eval --json --load out --split 96,4,0 --data-path {}", sets));
    EXPECT_NEAR(line.at(field), parse_json(alone.out, "eval").at("loss").get<double>(), 1e-5);
  }
}

TEST_F(ValidationSets, TakeTheNamesThatTheyAreGiven) {
  const std::string named = fmt::format("{} --train-iters 1 --validation-set-names", kBlend);
  EXPECT_TRUE(work_.train("run", named + " a b --tensorboard-dir board")
                  .validations.at(0)
                  .contains("valid_sets/b"));
  EXPECT_TRUE(mentions(work_.snapshot("board").begin()->second, {"lm loss validation-b"}));
  EXPECT_TRUE(mentions(work_.failure(named + " a a", 2), {"each of the 2 sets"}));
  EXPECT_TRUE(
      mentions(work_.failure("--multiple-validation-sets", 2), {"needs --full-validation"}));
}

TEST(Infilling, ChangesTheLossButNeitherALayoutNorAResumeChangesIt) {
  const Workspace work;
  const std::string flags =
      "--fim-data --fim-prefix-token P --fim-middle-token M --fim-suffix-token S --fim-pad-token _ "
      "--train-iters 4 --reset-attention-mask";
  const Metrics whole = work.train("whole", flags);
  const Metrics plain = work.train("plain", "--train-iters 4 --reset-attention-mask");
  EXPECT_GT(std::abs(whole.column("loss")[3] - plain.column("loss")[3]), 0.01);
  const std::string saving = flags + " --save out --load out --save-interval 2";
  work.train("parts", saving + " --exit-interval 2 --nproc 2");
  expect_same_training(work.train("parts", saving + " --micro-batch-size 4"), whole, 1e-4);
  EXPECT_TRUE(mentions(work.failure("--fim-data", 2), {"--fim-prefix-token", "<fim_prefix>"}));
}

}  // namespace
}  // namespace bevatron::test
