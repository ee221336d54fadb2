// The report, shell completion and --version.

#include <fmt/format.h>

#include <array>

#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

std::string step(int iteration, std::string_view loss) {
  return fmt::format(R"({{"iteration": {}, "loss": {}, "grad_norm": 1, "lr": 0.1, "skipped": {}, )"
                     R"("consumed_samples": {}, "consumed_tokens": {}, "step_seconds": 0.5}})"
                     "\r\n",
                     iteration, loss, loss == "null", 2 * iteration, 100 * iteration);
}

TEST(Report, ChartsWhatTrainingWrote) {
  const Workspace work;
  const Metrics metrics = work.train("first", "");
  ASSERT_EQ(work.run("bevatron report first.jsonl").status, 0);
  EXPECT_TRUE(mentions(
      contents_of(work / "report.html"),
      {"<span>first</span>", fmt::format("[8,64,1536,{:.6g},", metrics.steps[7].at("loss")),
       fmt::format("[3,24,576,{:.6g},", metrics.validations[0].at("valid_loss"))}));
}

TEST(Report, LaterLinesReplaceThoseOfARunThatWentBack) {
  const TempFolder folder;
  folder.write("run.jsonl",
               "\xEF\xBB\xBF" + step(1, "9") + step(2, "8") +
                   "{\"iteration\": 2, \"valid_loss\": 77}\n{\"iteration\": 3, \"lo\n\n" +
                   step(2, "7") + step(3, "null") + step(4, "5"));
  const Outcome outcome = run("bevatron report run.jsonl --output new/page.html", folder.path());
  EXPECT_TRUE(mentions(outcome.err, {"1 unreadable line", "line 4"}));
  EXPECT_TRUE(mentions(contents_of(folder / "new/page.html"),
                       {R"("loss":[[1,2,100,9,9,9],[2,4,200,7,7,7],[4,8,400,5,5,5]],"valid":[])",
                        "<td>200</td>", "<td>1</td></tr>"}));
}

TEST(Report, ChartsTheExpertsOfARunThatWasResumed) {
  const Workspace work;
  const std::string flags =
      "--num-experts 3 --moe-layer-freq 2 --moe-aux-loss-coeff 0.01 --moe-expert-capacity-factor 1 "
      "--save run --save-interval 9";
  work.train("sparse", flags + " --exit-interval 5");
  const MetricsLine last = work.train("sparse", flags).steps.at(7);
  work.write("dense.jsonl", step(1, "3"));
  work.succeed("bevatron report dense.jsonl sparse.jsonl");
  const auto layer = [&](int number) {
    const auto count = [&](int expert) {
      return last.at(fmt::format("tokens_per_expert/{}/{}", number, expert));
    };
    return std::array{count(0), count(1), count(2)};
  };
  const auto point = [&](const char* field) {
    return fmt::format("[8,64,1536,{:.6g},", last.at(field));
  };
  EXPECT_TRUE(mentions(
      contents_of(work / "report.html"),
      {"<h2>load_balancing_loss</h2>", point("load_balancing_loss"), point("dropped_tokens"),
       point("max_expert_load"), R"(data-loads="1"><h2>Load per expert at iteration 8: sparse)",
       fmt::format(R"("loads":[[{}],[{}]])", fmt::join(layer(0), ","), fmt::join(layer(1), ","))}));

  double assignments = last.at("dropped_tokens");
  for (const int number : {0, 1}) {
    for (const double count : layer(number)) assignments += count;
  }
  EXPECT_GT(last.at("dropped_tokens"), 0);
  EXPECT_EQ(assignments, 2 * 2 * 8 * 24);  // Layers, choices, samples and tokens.
}

TEST(Report, TakesTheLastLoadsThatStandAndHaveAShape) {
  const auto with = [](int iteration, const std::string& fields) {
    return "{" + fields + ", " + step(iteration, "3").substr(1);
  };
  const std::string wide = fmt::format("[[{}]]", fmt::join(std::vector(20'000, 12345), ", "));
  const TempFolder folder;
  folder.write("run.jsonl", with(1, R"("<b> loss": 2, "tokens_per_expert": )" + wide) +
                                with(2, R"("tokens_per_expert": [[1, 2]])") + step(2, "3") +
                                with(3, R"("tokens_per_expert": [[1, 2], [3]])") +
                                with(4, R"("tokens_per_expert": [["1"]])"));
  EXPECT_EQ(run("bevatron report run.jsonl", folder.path()).err, "");
  EXPECT_TRUE(
      mentions(contents_of(folder / "report.html"),
               {"at iteration 1: run", R"("loads":[[12345,)", "<h2>&#60;b&#62; loss</h2>"}));
}

TEST(Report, ALongRunKeepsItsSpikesInASmallPage) {
  const TempFolder folder;
  std::string lines;
  for (int at = 1; at <= 10'000; ++at) lines += step(at, at == 4321 ? "52" : "2");
  folder.write("run.jsonl", lines);
  run("bevatron report run.jsonl", folder.path());
  const std::string page = contents_of(folder / "report.html");
  EXPECT_TRUE(mentions(page, {"[4325,8650,432500,12,2,52]"}));
  EXPECT_LT(page.size(), 400'000);
}

TEST(Report, UsersTextStaysText) {
  const TempFolder folder;
  folder.write("<img src=x> & {{data}}.jsonl", step(1, "3"));
  run("bevatron report *.jsonl --title '</title><script>\"'", folder.path());
  const std::string page = contents_of(folder / "report.html");
  EXPECT_TRUE(mentions(page, {"&#60;img src=x&#62; &#38; {{data}}",
                              "<h1>&#60;/title&#62;&#60;script&#62;&#34;</h1>"}));
  EXPECT_EQ(page.find("<img"), std::string::npos);
}

TEST(Report, RefusesWhatIsNoMetricsFileAndOverwritesNone) {
  const TempFolder folder;
  folder.write("a.jsonl", step(1, "3"));
  folder.write("b.jsonl", "{\"text\": \"a corpus\"}\n[1]\n");
  const Outcome wrong = run("bevatron report b.jsonl", folder.path());
  EXPECT_EQ(wrong.status, 1);
  EXPECT_TRUE(mentions(wrong.err, {"b.jsonl", "line 1", "--metrics-file"}));
  for (const char* words : {"", "--output *.jsonl", "a.jsonl --names x y"}) {
    EXPECT_EQ(run(fmt::format("bevatron report {}", words), folder.path()).status, 2) << words;
  }
  EXPECT_EQ(contents_of(folder / "a.jsonl"), step(1, "3"));
}

TEST(Completion, BashOffersCommandsFlagsAndChoices) {
  const auto offers = [](std::string_view line) {
    return run(fmt::format(
                   R"(bash -c '. <(bevatron completion bash); COMP_WORDS=(bevatron {}); )"
                   R"(COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); _bevatron; echo ${{COMPREPLY[*]}}')",
                   line))
        .out;
  };
  EXPECT_EQ(offers("tr"), "train\n");
  EXPECT_EQ(offers("train --num-att"), "--num-attention-heads\n");
  EXPECT_EQ(offers("train --normalization R"), "RMSNorm\n");
  EXPECT_EQ(offers("run --un"), "--unset\n");
  EXPECT_EQ(offers("generate --min-l"), "\n");
  EXPECT_EQ(offers("completion f"), "fish\n");
  EXPECT_EQ(run("bevatron completion csh").status, 2);
}

TEST(Version, NamesTheBackendsAndTheSimdTarget) {
  EXPECT_TRUE(mentions(run("bevatron --version").out, {"backends: cpu", "SIMD target", "cuda: "}));
}

}  // namespace
}  // namespace bevatron::test
