// What earlier releases stored opens, and their runs go on as they would have there.
// tests/fixtures/releases/make describes the archives.

#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

class FirstRelease : public ::testing::Test, protected Workspace {
 protected:
  FirstRelease() {
    succeed(
        fmt::format("tar xzf '{}'", source_path("tests/fixtures/releases/0.1.0.tar.gz").string()));
  }

  /// The stored run `name`, with the flags that it had.
  static std::string stored_run(std::string_view name, std::string_view more) {
    return fmt::format("bevatron train $(cat {0}.flags) --metrics-file now.jsonl {1}", name, more);
  }

  void expect_continues(const std::string& name, std::string_view more = "") const {
    EXPECT_TRUE(mentions(succeed("bevatron inspect " + name).out, {"iteration 3"}));
    const Outcome outcome = succeed(stored_run(name, fmt::format("--load {} {}", name, more)));
    EXPECT_FALSE(mentions(outcome.err, {"warning"})) << outcome.err;
    expect_same_training(metrics("now"), metrics(name), 1e-4);
    EXPECT_TRUE(mentions(succeed("bevatron inspect " + name).out, {"iteration 6"}));
  }
};

TEST_F(FirstRelease, ADecoderOfVersion1Continues) { expect_continues("decoder"); }

TEST_F(FirstRelease, InstructionTuningContinues) { expect_continues("records"); }

TEST_F(FirstRelease, ARunOfEpochsContinuesAndKeepsItsAveraging) {
  succeed("cp -r epochs other");
  succeed(stored_run("epochs", "--exit-interval 4"));
  succeed(stored_run("epochs", ""));
  expect_same_training(metrics("now"), metrics("epochs"), 1e-4);

  succeed(stored_run(
      "epochs", "--load other --save other --calculate-per-token-loss --metrics-file other.jsonl"));
  const double kept = metrics("epochs").steps.at(0).at("grad_norm");
  EXPECT_GT(std::abs(metrics("other").steps.at(0).at("grad_norm") / kept - 1), 1e-2);
}

TEST_F(FirstRelease, RetroOfVersion2ContinuesWithItsStoredNeighbours) { expect_continues("retro"); }

TEST_F(FirstRelease, AnImageModelOfVersion2ContinuesWithItsSetAndLoaderRecord) {
  EXPECT_TRUE(mentions(succeed("bevatron inspect images").out, {" 3 ", "no fault"}));
  expect_continues("vision");
}

TEST_F(FirstRelease, ARetroProjectIsSearchedAndKeepsItsWork) {
  const Path index = path() / "project/retrieval/index/Flat.faiss";
  const auto written = std::filesystem::last_write_time(index);
  succeed("bevatron retro build --retro-project-dir project");
  succeed("bevatron retro query --retro-project-dir project");
  EXPECT_EQ(std::filesystem::last_write_time(index), written);
  EXPECT_TRUE(mentions(
      succeed("bevatron generate --load retro --retro-project-dir project --prompt 'cedar ce' "
              "--tokens 2")
          .out,
      {"retrieved for the chunk \"cedar ce\"", ": \"cedar ce"}));
}

TEST_F(FirstRelease, ItsOwnCommandContinuesARun) {
  succeed(stored_run("decoder", ""));
  expect_same_training(metrics("now"), metrics("decoder"), 1e-4);
}

TEST_F(FirstRelease, ARunWithoutFingerprintsKeepsItsOrderAndRefusesWhatItsFlagsShowToDiffer) {
  for (const char* change : {"--seed 5", "--split 1,1", "--data-path data_text_document"}) {
    const Outcome outcome = run(stored_run("decoder", fmt::format("--load decoder {}", change)));
    EXPECT_TRUE(mentions(outcome.err, {"had other data", "--new-data"})) << change;
  }
  succeed(
      "cp -r images more && echo '{splits: {train: {datasets: [{path: images}, {path: more}]}}}' "
      ">two.yaml");
  EXPECT_TRUE(mentions(run(stored_run("vision", "--load vision --data-path two.yaml")).err,
                       {"train_dataloader.json", "--new-data"}));
  expect_continues("decoder",
                   "--train-iters 60 --exit-interval 6 --use-checkpoint-opt_param-scheduler");
}

TEST_F(FirstRelease, ADamagedLoaderRecordIsNoProofOfTheSameData) {
  write("loader/iter_0000003/train_dataloader.json", "{");
  EXPECT_TRUE(mentions(run(stored_run("vision", "--load vision")).err,
                       {"train_dataloader.json", "--new-data"}));
  succeed(stored_run("vision", "--load vision --new-data"));
}

TEST_F(FirstRelease, ARunOnQuestionsKeepsItsOrderAndItsLoss) {
  succeed(stored_run("questions", "--load questions --exit-interval 4"));
  succeed(stored_run("questions", "--load questions"));
  expect_same_training(metrics("now"), metrics("questions"), 1e-4);
}

TEST_F(FirstRelease, ARunWithoutFingerprintsResumesAfterItsDataHasMoved) {
  succeed("mv project moved");
  expect_continues("decoder", "--data-path moved/data_text_document");
}

TEST_F(FirstRelease, ARunWithoutFingerprintsKeepsItsOrderThoughItsCommandFindsNoData) {
  succeed("mv project moved && bevatron convert --load decoder --save copy --to native");
  for (const char* folder : {"decoder", "copy"}) {
    succeed("rm -f now.jsonl");
    succeed(stored_run(
        "decoder",
        fmt::format("--load {0} --save {0} --data-path moved/data_text_document --train-iters 60 "
                    "--exit-interval 6 --use-checkpoint-opt_param-scheduler",
                    folder)));
    expect_same_training(metrics("now"), metrics("decoder"), 1e-4);
  }
}

TEST_F(FirstRelease, ALengthenedRetroRunGetsTheNeighboursOfItsOwnOrder) {
  const std::string longer = "--load retro --train-iters 40 --use-checkpoint-opt_param-scheduler";
  EXPECT_TRUE(mentions(run(stored_run("retro", longer)).err, {"retro query"}));
  succeed("bevatron retro query $(cat retro.flags) " + longer);
  succeed(stored_run("retro", longer));
  Metrics start = metrics("now");
  ASSERT_EQ(start.steps.size(), 37U);
  start.steps.resize(3);
  expect_same_training(start, metrics("retro"), 1e-4);
}

}  // namespace
}  // namespace bevatron::test
