#include <nlohmann/json.hpp>

#include <sstream>

#include "base/json.h"
#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

std::vector<Json> json_lines_with(const std::string& text, const char* key) {
  std::vector<Json> found;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    if (Json json = Json::parse(line); json.contains(key)) found.push_back(std::move(json));
  }
  return found;
}

class TaskRun : public ::testing::Test {
 protected:
  TaskRun() {
    work.write("last<b>.txt", "the quick brown fox\nover the lazy dogs\nlazy dogs end\n");
    work.write("pick.jsonl", R"({"ctx": "the quick", "endings": ["zzzzz", "brown"], "label": 1})"
                             "\n"
                             R"({"ctx": "lazy", "endings": ["dogs over", "q"], "label": 0})");
  }

  std::vector<Json> evaluate(std::string_view flags) const {
    return json_lines_with(
        work.succeed(fmt::format("bevatron eval --load saved --json --threads 1 {} --task {}",
                                 flags, kFiles))
            .out,
        "task");
  }

  static constexpr std::string_view kFiles = "'last<b>.txt' pick.jsonl";
  Workspace work;
};

TEST_F(TaskRun, TrainingMeasuresWhatEvalDoesAndIsNotChangedByIt) {
  for (const std::string_view layout :
       {"",
        "--nproc 4 --tensor-model-parallel-size 2 --sequence-parallel "
        "--use-distributed-optimizer --eval-iters 0 --recompute-granularity full "
        "--recompute-method uniform "
        "--recompute-num-layers 1"}) {
    SCOPED_TRACE(layout);
    work.succeed("rm -rf plain.jsonl watched.jsonl saved");
    const Metrics plain = work.train("plain", layout);
    Metrics watched =
        work.train("watched", fmt::format("{} --save saved --save-interval 8 --eval-task {} "
                                          "--eval-task-interval 3",
                                          layout, kFiles));
    std::erase_if(watched.steps, [](const MetricsLine& line) { return line.contains("task"); });
    expect_same_training(watched, plain, 0);

    const std::vector<Json> lines = json_lines_with(contents_of(work / "watched.jsonl"), "task");
    ASSERT_EQ(lines.size(), 6);
    EXPECT_EQ(lines[0]["iteration"], 3);
    EXPECT_EQ(lines[5]["iteration"], 8);
    const std::vector<Json> alone = evaluate("");
    const double perplexity = alone.at(0).at("perplexity");
    EXPECT_NEAR(lines[4]["perplexity"], perplexity, 1e-4 * perplexity);
    EXPECT_GT(lines[0]["perplexity"], perplexity);
    EXPECT_EQ(lines[5]["acc_norm"], alone.at(1).at("acc_norm"));
  }
  work.succeed("bevatron report watched.jsonl");
  EXPECT_TRUE(mentions(contents_of(work / "report.html"),
                       {"<h2>pick: acc_norm</h2>", "<h2>last&#60;b&#62;: perplexity</h2>"}));
  EXPECT_EQ(evaluate("--per-record --nproc 3"), evaluate("--per-record --max-batch-sequences 1"));
}

TEST_F(TaskRun, ACacheThatCannotHoldThemIsRefusedBeforeTheFirstStep) {
  work.write("long.txt", std::string(100, 'a') + " end\n");
  for (const auto& [gigabytes, words] : {std::pair{"1e-9", "the caches need at least"},
                                         {"1e-4", "a record of long makes 104 tokens"}}) {
    const Outcome outcome = work.run(Workspace::command(
        "small", fmt::format("--eval-task long.txt --max-position-embeddings 128 "
                             "--cache-memory-gb {}",
                             gigabytes)));
    EXPECT_TRUE(mentions(outcome.err, {words, "--cache-memory-gb"}));
    EXPECT_TRUE(!std::filesystem::exists(work / "small.jsonl") ||
                work.metrics("small").steps.empty());
  }
}

TEST_F(TaskRun, LayoutsThatCannotRunThemAreRefusedByName) {
  EXPECT_TRUE(
      mentions(work.failure("--eval-task pick.jsonl --nproc 2 --pipeline-model-parallel-size 2", 2),
               {"--eval-task does not go with pipeline parallelism"}));
  work.train("fp8", "--train-iters 1 --bf16 --fp8-format e4m3 --save saved --save-interval 1");
  EXPECT_EQ(evaluate("").size(), 2);
  EXPECT_TRUE(
      mentions(work.run("bevatron eval --load saved --task pick.jsonl --fp8-format e4m3").err,
               {"without the casts of --fp8-format"}));
  EXPECT_TRUE(mentions(work.failure("--eval-task none.jsonl"), {"none.jsonl"}));
}

}  // namespace
}  // namespace bevatron::test
