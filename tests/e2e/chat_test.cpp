// `serve` is tested with OpenAI's own client, in tests/oracles/test_serve.py.

#include <nlohmann/json.hpp>

#include <sstream>

#include "base/json.h"
#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

TEST(Chat, KeepsItsCacheAndForgetsWhatNoLongerFits) {
  const Workspace work;
  work.train("run", "--max-position-embeddings 200 --save saved --save-interval 8");
  const std::string model =
      "--load saved --sft-template plain --threads 1 --json --tokens 8 "
      "--temperature 0 --system-prompt fox";
  const auto chat = [&](const std::string& typed, std::string_view flags = "") {
    work.write("typed", typed);
    std::istringstream lines(
        work.succeed(fmt::format("bevatron chat {} {} < typed", model, flags)).out);
    std::vector<Json> answers;
    for (std::string line; std::getline(lines, line);) answers.push_back(Json::parse(line));
    return answers;
  };
  const std::string first(100, 'a');
  const std::string typed = first + "\r\n\r\ndogs\\\r\nend\r\n" + first + "\r\n/clear\r\n" + first;
  const std::vector<Json> turns = chat(typed + "\r\n/exit\r\nunread");
  ASSERT_EQ(turns.size(), 4);
  const Json alone =
      Json::parse(work.succeed(fmt::format("bevatron generate {} --prompt {}", model, first)).out);
  EXPECT_EQ(turns[0]["token_ids"], alone["token_ids"]);
  EXPECT_EQ(turns[3]["token_ids"], alone["token_ids"]);
  EXPECT_EQ(turns[3]["prompt_tokens"], 105);
  EXPECT_GE(turns[1]["cached_tokens"], 64);
  const auto added = [&](int turn) { return turns[turn]["text"].get<std::string>().size() + 1; };
  EXPECT_EQ(turns[1]["prompt_tokens"], 105 + added(0) + 8);
  EXPECT_EQ(turns[2]["prompt_tokens"], 5 + 8 + added(1) + 100);
  EXPECT_EQ(chat(typed, "--nproc 2 --tensor-model-parallel-size 2").at(2)["token_ids"],
            turns[2]["token_ids"]);

  work.write("typed", std::string(300, 'a'));
  EXPECT_TRUE(mentions(work.run(fmt::format("bevatron chat {} < typed", model)).err, {"only 200"}));
  EXPECT_TRUE(mentions(work.run("bevatron chat --load saved < typed").err, {"--sft-template"}));
}

TEST(Serve, RefusesAnOpenAddressWithoutAKeyAndNeverShowsOne) {
  // There is no such model, so nothing could listen even if these checks failed.
  for (const char* host : {"0.0.0.0", "::", "''"}) {
    const Outcome open =
        run(fmt::format("BEVATRON_API_KEY= bevatron serve --load /no --host {}", host));
    EXPECT_EQ(open.status, 2);
    EXPECT_TRUE(mentions(open.err, {"no loopback address", "--api-key"}));
  }
  const Outcome bad = run("bevatron serve --load /no --api-key 'open sesame'");
  EXPECT_TRUE(mentions(bad.err, {"--api-key must be"}));
  EXPECT_FALSE(mentions(bad.err, {"sesame"}));
}

}  // namespace
}  // namespace bevatron::test
