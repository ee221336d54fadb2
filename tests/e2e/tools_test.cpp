// The report, shell completion and --version.

#include <fmt/core.h>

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
