#include <nlohmann/json.hpp>

#include "base/json.h"
#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

TEST(Profile, ListsTheOpsAndTracesEachRankWithoutChangingResults) {
  const Workspace workspace;
  const std::string layout = "--nproc 2 --eval-iters 0";
  const Outcome outcome = workspace.run(
      Workspace::command("timed", layout + " --timing-log-level 2 --trace-file trace.json"));
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_TRUE(mentions(outcome.out, {"time per step, over 7", "GFLOP/s", "GB/s", "adamw",
                                     "matmul, forward 24 x 96 x 32", "whole step"}));
  expect_same_training(workspace.metrics("timed"), workspace.train("plain", layout), 0);

  for (const char* file : {"trace.json", "trace.json.1"}) {
    const Json trace = read_json_file(workspace / file);
    std::map<std::string, int> spans;
    for (const Json& event : trace.at("traceEvents")) {
      if (event.at("ph") == "X" && event.at("dur") >= 0) ++spans[event.at("name")];
    }
    EXPECT_EQ(spans["step"], 8);
    EXPECT_EQ(spans["attention"], 8 * 4 * 4);  // Steps, microbatches and layers.
    EXPECT_GE(spans["burst"], spans["attention"]);
    EXPECT_GT(spans["task"], spans["burst"]);
  }
}

TEST(Selftest, PassesOnThisMachine) {
  const Outcome outcome = run("bevatron selftest --threads 2");
  EXPECT_EQ(outcome.status, 0) << outcome.out;
#if defined(__aarch64__)
  const char* const plainest = "NEON)";
#else
  const char* const plainest = "portable)";
#endif
  EXPECT_TRUE(mentions(outcome.out, {"attention", "bf16", plainest, " passed, 0 failed"}));
}

}  // namespace
}  // namespace bevatron::test
