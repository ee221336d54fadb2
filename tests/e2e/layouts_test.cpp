// The promise that any layout gives one rank's results, with a real process for each rank.

#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

struct Layout {
  const char* name;
  const char* flags;
};

void PrintTo(const Layout& layout, std::ostream* out) { *out << layout.name; }

constexpr Layout kLayouts[] = {
    {"Dp4", "--nproc 4"},
    {"Tp2", "--nproc 2 --tensor-model-parallel-size 2"},
    {"Tp4", "--nproc 4 --tensor-model-parallel-size 4"},
    {"Tp2Sequence", "--nproc 2 --tensor-model-parallel-size 2 --sequence-parallel"},
    {"Pp2", "--nproc 2 --pipeline-model-parallel-size 2"},
    {"Pp2Uneven",
     "--nproc 2 --pipeline-model-parallel-size 2 --decoder-first-pipeline-num-layers 3"},
    {"Pp4", "--nproc 4 --pipeline-model-parallel-size 4"},
    {"Pp2Interleaved",
     "--nproc 2 --pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1"},
    {"Tp2Pp2Dp2", "--nproc 8 --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2"},
};

constexpr const char* kRecomputation[] = {
    "", "--recompute-activations",
    "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
    "--recompute-granularity full --recompute-method block --recompute-num-layers 1"};

class Layouts : public ::testing::TestWithParam<Layout> {};

TEST_P(Layouts, MatchOneRank) {
  const Workspace workspace;
  int runs = 0;
  for (const std::string_view model : {kGpt, kLlama}) {
    const Metrics expected = workspace.train(std::to_string(++runs), model);
    ASSERT_GT(expected.steps.at(0).at("grad_norm"), 0.5) << "clipping must be at work";
    for (const char* optimizer : {"", "--use-distributed-optimizer"}) {
      for (const char* recompute : kRecomputation) {
        const std::string flags =
            fmt::format("{} {} {} {}", model, GetParam().flags, optimizer, recompute);
        SCOPED_TRACE(flags);
        expect_same_training(workspace.train(std::to_string(++runs), flags), expected, 1e-4);
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(All, Layouts, ::testing::ValuesIn(kLayouts),
                         [](const auto& test) { return std::string(test.param.name); });

TEST(Ranks, DocumentMasksAndARampingBatchMatchOneRank) {
  const Workspace workspace;
  const auto train = [&](std::string_view name, std::string_view layout) {
    std::string command = Workspace::command(
        name,
        fmt::format("--reset-attention-mask --reset-position-ids --eod-mask-loss --seq-length 23 "
                    "--rampup-batch-size 2 2 18 {}",
                    layout));
    command.replace(command.find("--train-iters 8"), 15, "--train-samples 48");
    const Outcome outcome = workspace.run(command);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return workspace.metrics(name);
  };
  const Metrics expected = train("one", "");
  EXPECT_EQ(expected.column("batch_size").front(), 2);
  EXPECT_EQ(expected.column("batch_size").back(), 8);
  expect_same_training(train("many",
                             "--nproc 8 --tensor-model-parallel-size 2 --sequence-parallel "
                             "--pipeline-model-parallel-size 2"),
                       expected, 1e-4);
}

TEST(Ranks, FewerDocumentsThanRanksStillTrain) {
  const Workspace workspace;
  workspace.write("text.txt", "one short document, a little longer than a sample");
  ASSERT_EQ(workspace
                .run("bevatron preprocess --input text.txt --output-prefix data --append-eod "
                     "--tokenizer-type ByteTokenizer --workers 4 --overwrite")
                .status,
            0);
  expect_same_training(workspace.train("four", "--split 1 --nproc 4"),
                       workspace.train("one", "--split 1"), 1e-4);
}

TEST(Ranks, AnErrorOnOneRankIsReportedOnce) {
  const Workspace workspace;
  const std::string error = workspace.failure("--nproc 4 --metrics-file text.txt/metrics.jsonl");
  EXPECT_TRUE(mentions(error, {"text.txt"}));
  EXPECT_EQ(std::count(error.begin(), error.end(), '\n'), 1) << error;
}

}  // namespace
}  // namespace bevatron::test
