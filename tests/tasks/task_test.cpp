// That the prompts are lm-eval's is tested against it, in tests/oracles/test_tasks.py.

#include "tasks/task.h"

#include "support/files.h"
#include "support/messages.h"

namespace bevatron::tasks {
namespace {

using test::mentions;

class TaskFiles : public ::testing::Test {
 protected:
  std::vector<Task> read(const std::vector<std::string>& words) {
    return read_tasks(words, {*bytes, 200}, log.log());
  }
  Task read(const Path& name, std::string_view contents) {
    return read({folder.write(name, contents)}).at(0);
  }

  /// Each record's context and right choice.
  std::string shown(const Task& task) const {
    std::string text;
    for (const Record& record : task.records)
      text +=
          bytes->decode(record.context) + bytes->decode(record.choices.at(record.answer).ids) + "|";
    return text;
  }

  test::TempFolder folder;
  test::RecordedLog log;
  std::unique_ptr<Tokenizer> bytes = make_tokenizer({});
};

TEST_F(TaskFiles, MmluIsTheSameWithAndWithoutAHeader) {
  const std::string expected =
      "The following are multiple choice questions (with answers) about set theory.\n\n"
      "Is |a|b|c|d|;\nso?\nA. 1.50\nB. None\nC. a, b\nD. \nAnswer: C|";
  for (const char* contents :
       {"\"Is |a|b|c|d|;\nso? \",1.50,None,\"a, b\",,C\n",
        "\"Is |a|b|c|d|;\r\nso?\";1.50;None;a, b;;C\r\n",
        "answer,question,A,B,C,D\n2,\"Is |a|b|c|d|;\nso?\",1.50,None,\"a, b\",\n",
        "question,answer,D,C,B,A\n\"Is |a|b|c|d|;\nso?\",C,,\"a, b\",None,1.50\n"})
    EXPECT_EQ(shown(read("set_theory_test.csv", contents)), expected) << contents;
  EXPECT_EQ(shown(read("any.jsonl", R"({"question": "Is |a|b|c|d|;\nso?", "subject": "set_theory",)"
                                    R"( "choices": [1.50, "None", "a, b", ""], "answer": 2})")),
            expected);
  EXPECT_EQ(log.warnings, "");
  EXPECT_EQ(read("quiz.csv", "|a|b|c|d|e|f|?,1,2,3,4,A\n").records.size(), 1);
  EXPECT_TRUE(mentions(log.warnings, {"quiz.csv", "subject"}));
}

TEST_F(TaskFiles, ArcIsTheSameInAi2sFormAndTheHubs) {
  for (const char* record :
       {R"({"question": {"stem": "Why?", "choices": [{"text": "So", "label": "1"},)"
        R"( {"text": "Thus", "label": "2"}]}, "answerKey": "2"})",
        R"({"question": "Why?", "choices": {"text": ["So", "Thus"], "label": ["B", "A"]},)"
        R"( "answerKey": "A"})"})
    EXPECT_EQ(shown(read("arc.jsonl", record)), "Question: Why?\nAnswer: Thus|");
}

TEST_F(TaskFiles, AFolderGivesItsTestSplitIfThatHasAnswers) {
  const auto record = [](const char* context, const char* label) {
    return fmt::format(R"({{"ctx": "{}", "endings": ["a", "b"], "label": "{}"}})", context, label);
  };
  for (const char* set : {"open/set", "secret/set"}) {
    create_folder(folder / set);
    folder.write(Path(set) / "train.jsonl", record("train", "0"));
    folder.write(Path(set) / "validation.jsonl", record("valid", "0"));
    folder.write(Path(set) / "test.jsonl", record("test", set[0] == 'o' ? "1" : ""));
  }
  const std::vector<Task> both = read({folder / "open/set", folder / "secret/set/"});
  EXPECT_EQ(both.at(0).name + " " + shown(both[0]), "open/set test b|");
  EXPECT_EQ(both.at(1).name + " " + shown(both[1]), "secret/set valid a|");
}

TEST_F(TaskFiles, FaultsNameTheirLine) {
  const std::string good = R"({"ctx": "a", "endings": ["b", "c"], "label": 1})"
                           "\n";
  for (const auto& [bad, why] : std::map<std::string, std::string_view>{
           {R"({"ctx": "a", "endings": ["b", "c"], "label": 2})", "from 0 to 1"},
           {R"({"ctx": "a", "endings": ["b", "c"], "label": 0.5})", "from 0 to 1"},
           {R"({"ctx": "a", "endings": ["b", "c"]})", "no answer"},
           {R"({"ctx": "a", "endings": ["b"], "label": 0})", "1 choices"},
           {R"({"text": "a b"})", "keep the tasks apart"},
           {R"({"text": "a b", "label": 1})", "only a text"},
           {R"({"text": ")" + std::string(200, 'a') + "\"}", "sees only 200"}}) {
    EXPECT_TRUE(mentions(test::error_of([&, &record = bad] { read("a.jsonl", good + record); }),
                         {"a.jsonl, line 2", why}));
  }
  EXPECT_TRUE(mentions(test::error_of([&] { read("a.dat", "q,a,b,c,d,A\n"); }), {"plain text"}));
  EXPECT_TRUE(mentions(test::error_of([&] { read("a.jsonl", ""); }), {"no records"}));
}

}  // namespace
}  // namespace bevatron::tasks
