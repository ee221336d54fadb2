// `generate` with many prompts, and on several ranks.

#include <nlohmann/json.hpp>

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <sstream>

#include "base/json.h"
#include "bevatron/bevatron.h"
#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

class ManyPrompts : public ::testing::Test, protected Workspace {
 protected:
  ManyPrompts() {
    train("run",
          fmt::format("{} --max-position-embeddings 128 --save saved --save-interval 8", kLlama));
    write("prompts.jsonl", R"({"prompt": "the quick", "id": "a"}
{"prompt": "", "seed": 7, "max_tokens": 40, "id": 12345678901234567890123}
{"prompt": "the quick brown", "temperature": 0, "topic": "foxes"}
)");
  }

  Outcome generate(std::string_view flags, std::string_view before = "") const {
    return run(fmt::format("{} bevatron generate --load saved --tokens 9 {}", before, flags));
  }

  std::vector<Json> ids(std::string_view flags, std::string_view before = "") const {
    const Outcome outcome = generate(flags, before);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    std::vector<Json> lists;
    std::istringstream lines(outcome.out);
    for (std::string line; std::getline(lines, line);)
      lists.push_back(Json::parse(line)["token_ids"]);
    return lists;
  }
};

TEST_F(ManyPrompts, EachGetsWhatItGetsAloneOnAnyLayout) {
  const std::vector<Json> alone{ids("--json --prompt 'the quick'").at(0),
                                ids("--json --prompt '' --seed 7 --tokens 40").at(0),
                                ids("--json --prompt 'the quick brown' --temperature 0").at(0)};
  EXPECT_EQ(ids("--prompts-file prompts.jsonl"), alone);
  EXPECT_EQ(ids("--prompts-file - --max-batch-sequences 2 --max-batch-tokens 3 < prompts.jsonl"),
            alone);
  const std::string divided = "--prompts-file prompts.jsonl --tensor-model-parallel-size 2";
  EXPECT_EQ(ids(divided), alone);
  EXPECT_EQ(ids(divided + " --nproc 2"), alone);
  EXPECT_EQ(ids("--prompts-file prompts.jsonl", "BEVATRON_SIMULATED_DEVICE=1"), alone);
  EXPECT_EQ(ids(divided + " --nproc 2", "BEVATRON_SIMULATED_DEVICE=1"), alone);
  write("prompts.csv", "Prompt,seed,max_tokens\nthe quick,,\n,7,40.0\n");
  EXPECT_EQ(ids("--prompts-file prompts.csv"), std::vector(alone.begin(), alone.begin() + 2));

  const Outcome outcome = generate("--prompts-file prompts.jsonl");
  EXPECT_TRUE(mentions(
      outcome.out,
      {R"({"id": "a", "text": )", R"({"id": 12345678901234567890123, )", R"("finish": "length")"}));
  EXPECT_TRUE(mentions(outcome.err, {"no effect: topic"}));

  write("chat.jsonl", R"({"messages": [{"role": "user", "content": "Hi"}]})"
                      "\n"
                      R"({"prompt": "Hi"})");
  const Json answer = ids("--json --sft-template instruction --prompt Hi").at(0);
  EXPECT_EQ(ids("--prompts-file chat.jsonl --sft-template instruction"), std::vector(2, answer));

  LanguageModel model(path() / "saved", {"--threads", "1"});
  const std::vector<std::string> texts = model.generate_batch({"the", "fox"}, {.max_tokens = 9});
  const auto give_up = [](std::string_view) { throw std::runtime_error("enough"); };
  EXPECT_THROW(model.generate("fox", {}, give_up), std::runtime_error);
  EXPECT_EQ(texts, (std::vector{model.generate("the", {.max_tokens = 9}),
                                model.generate("fox", {.max_tokens = 9})}));
}

TEST_F(ManyPrompts, ABadRecordIsNamedBeforeAnyIsAnswered) {
  for (const auto& [record, fault] : std::map<std::string, std::string>{
           {R"({"question": "a"})", "question"},
           {R"({"prompt": "a", "top_p": "0,5"})", "0,5"},
           {R"({"prompt": "a", "top_p": 2})", "top_p"},
           {R"({"prompt": "a", "seed": -1})", "seed"},
           {R"({"prompt": "a", "image": "a.png"})", "vision tower"},
           {R"({"prompt": "a", "system": "b"})", "--sft-template"},
           {fmt::format(R"({{"prompt": "{}"}})", std::string(129, 'a')), "129 tokens"}}) {
    write("bad.jsonl", "{\"prompt\": \"a\"}\n" + record);
    const Outcome outcome = generate("--prompts-file bad.jsonl");
    EXPECT_NE(outcome.status, 0);
    EXPECT_EQ(outcome.out, "");
    EXPECT_TRUE(mentions(outcome.err, {"bad.jsonl, line 2", fault}));
  }
  write("users.jinja",
        "{% for m in messages if m.role != 'tool' %}{{ m.content }}{{ eos_token }}{% endfor %}");
  const std::string turns = R"({"messages": [{"role": "user", "content": "a"}, )";
  for (const auto& [record, fault] : std::map<std::string, std::string>{
           {R"({"prompt": "a", "tools": [{"name": "f"}]})", "'tools'"},
           {turns + R"({"role": "assistant", "content": "", "tool_calls": [{"name": "f"}]},)" +
                R"({"role": "user", "content": "b"}]})",
            "'tool_calls'"},
           {turns + R"({"role": "tool", "content": "b"}]})", "tools' results"}}) {
    write("tools.jsonl", record);
    EXPECT_TRUE(mentions(generate("--prompts-file tools.jsonl --sft-template users.jinja").err,
                         {"no place for", fault}));
  }
  EXPECT_TRUE(
      mentions(generate("--prompts-file prompts.jsonl --prompt a").err, {"--prompts-file"}));
  const Outcome divided =
      generate("--prompts-file bad.jsonl --tensor-model-parallel-size 2 --nproc 2");
  EXPECT_NE(divided.status, 0);
  EXPECT_TRUE(mentions(divided.err, {"bad.jsonl, line 2"}));
  EXPECT_TRUE(
      mentions(generate("--prompt a --tensor-model-parallel-size 2 --nproc 4").err, {"--nproc 2"}));
}

}  // namespace
}  // namespace bevatron::test
