#include "data/sources/question_source.h"

#include <gtest/gtest.h>

#include <set>

#include "data/sources/data_history.h"
#include "support/files.h"
#include "support/messages.h"

namespace bevatron::test {
namespace {

class Questions : public ::testing::Test {
 protected:
  Questions() { format.default_system = "S"; }

  QuestionSet read(const std::string& name, std::string_view records, int64_t seq_length = 200) {
    return {name, {folder.write("records.json", records)}, {format, *tokenizer}, seq_length};
  }

  /// "PROMPT|ANSWER" of the only record.
  std::string written(const std::string& name, std::string_view record, int64_t seq_length = 200) {
    const QuestionSet set = read(name, fmt::format("[{}]", record), seq_length).with_cut_records();
    const auto [ids, prompt_length] = set[0];
    EXPECT_EQ(ids.back(), tokenizer->eod());
    return tokenizer->decode(ids.first(ids.size() - 1)).insert(prompt_length, "|");
  }

  /// A set whose answers are `count` letters from `first` on.
  QuestionSet letters(char first, int count) {
    std::string records;
    for (int i = 0; i < count; ++i) {
      records += fmt::format("{{\"question\": \"q\", \"answer\": \"{:c}\"}}\n", first + i);
    }
    return read("oasst", records, kLength);
  }

  std::unique_ptr<BatchSource> open(QuestionData data) {
    return std::move(question_source(std::move(data))->open(config, {100, 0, 0}, Log())[0]);
  }

  void follow_megatron() {
    config.history = std::make_shared<DataHistory>(DataHistory{.megatron_questions = true});
  }

  static std::string answers(const BatchSource& source, int64_t first, int64_t count) {
    std::string text;
    for (int64_t n = first; n < first + count; ++n) {
      text += static_cast<char>(source.sample(n).tokens.back());
    }
    return text;
  }

  static constexpr int64_t kLength = 20;
  TempFolder folder;
  std::unique_ptr<Tokenizer> tokenizer = make_tokenizer({});
  ChatTemplate format = *built_in_template("retro");
  DataSettings config{.seq_length = kLength, .eod = 256, .eod_mask_loss = true};
};

TEST_F(Questions, TheSetsNameChoosesThePrompt) {
  constexpr auto kRecord = R"({"question": "Q?", "answer": "A", "sub-paragraphs": ["T", "P"]})";
  const std::string context = "System: S\n\ntitle: T, source: P\n\n";
  EXPECT_EQ(written("open_inst", kRecord), "System: S\n\nQ?| A");
  EXPECT_EQ(written("quac", kRecord), context + "Q?| A");
  EXPECT_EQ(written("nq", kRecord),
            context + "User: Q? Reply in a few words.\n\nAssistant: The answer is| A");
  EXPECT_EQ(written("BoolQ", kRecord),
            context + "User: Q? Reply with True or False.\n\nAssistant:| A");
  format.long_answer_hint = " {at length}";
  EXPECT_EQ(written("mine", kRecord), context + "User: Q? {at length}\n\nAssistant:| A");
}

TEST_F(Questions, EveryFormOfAnswerAndPassage) {
  const auto tail = [&](std::string_view fields) {
    return written("quac", fmt::format(R"({{"question": "Q", {}}})", fields)).substr(11);
  };
  EXPECT_EQ(tail(R"("answers": ["a", "b"], "answer": "c")"), "title: , source: \n\nQ| a");
  EXPECT_EQ(tail(R"("answers": [{"text": " a\n"}], "sub_paragraph": "p")"),
            "title: , source: p\n\nQ| a");
  EXPECT_EQ(tail(R"("answers": {"text": ["a ", "b"], "answer_start": [0, 4]})"),
            "title: , source: \n\nQ| a");
  EXPECT_EQ(read("nq", R"([{"question": "Q", "answers": {"text": []}}])").unanswered(), 1);
  EXPECT_EQ(tail(R"("answer": 1.50, "sub-paragraphs": "p", "ctxs": [{"text": "c"}])"),
            "title: , source: p\n\nQ| 1.50");
  EXPECT_EQ(tail(R"("answer": ["x"], "qa_type": "multi_choice_qa",
                    "multichoice_options": ["x", "y"])"),
            "title: , source: \n\nQ\nPick one of these: (A) x (B) y| x");
}

TEST_F(Questions, AsInMegatronThePassageIsCutFirstThenTheAnswerThenTheQuestion) {
  constexpr auto kRecord = R"({"question": "Q?", "answer": "ABC", "sub_paragraph": "é!"})";
  EXPECT_EQ(written("quac", kRecord, 36), "System: S\n\ntitle: , source: éQ?| ABC");
  EXPECT_EQ(written("quac", kRecord, 35), "System: S\n\ntitle: , source: Q?| ABC");
  EXPECT_EQ(written("quac", kRecord, 15), "System: S\n\nQ?| A");
  EXPECT_EQ(written("quac", kRecord, 13), "System: S\n\nQ?|");
  EXPECT_EQ(written("quac", kRecord, 12), "System: S\n\n| ");
  EXPECT_EQ(read("quac", fmt::format("[{}]", kRecord), 17).too_long(), 0);
  EXPECT_EQ(read("quac", fmt::format("[{}]", kRecord), 16).too_long(), 1);
}

TEST_F(Questions, ARecordThatIsTooLongIsDroppedUnlessTheRunBeganByCuttingIt) {
  const QuestionData data{.train = {{read("oasst", R"([{"question": "q", "answer": "123456789"},
      {"question": "q", "answer": "a"}])",
                                          kLength)}}};
  EXPECT_EQ(data.train[0].records.length_for_all(), 22);
  EXPECT_EQ(answers(*open(data), 0, 4), "aaaa");
  EXPECT_EQ(question_source(data)->open_whole(config, Part::train, {}).count, 1);
  follow_megatron();
  EXPECT_EQ(answers(*open(data), 0, 4), "7a7a");
}

TEST_F(Questions, FaultyRecordsAreCountedOrNamed) {
  const QuestionSet set = read("nq",
                               "\xEF\xBB\xBF[\r\n"
                               R"({"question": "a", "answers": []},
                                     {"question": "b", "answer": "c"}])");
  EXPECT_EQ(set.size(), 1);
  EXPECT_EQ(set.unanswered(), 1);
  EXPECT_TRUE(mentions(error_of([&] { read("nq", R"([{"question": "a"}])"); }),
                       {"records.json", "line 1", "answers"}));
  EXPECT_TRUE(mentions(error_of([&] { read("nq", R"([{"query": "a", "answer": "b"}])"); }),
                       {"no 'question'", "query"}));
}

TEST_F(Questions, TrainingFilesAreJoinedInOrder) {
  create_folder(folder / "nq");
  for (const char* name : {"nq_QA_train_2.json", "nq_QA_train.json", "nq_QA_train.json.bak",
                           "nq_QA_dev.json", "nq_QA_dev2.json"}) {
    folder.write(Path("nq") / name, "[]");
  }
  EXPECT_EQ(question_files(folder.path(), "nq", Part::train),
            (std::vector{folder / "nq/nq_QA_train.json", folder / "nq/nq_QA_train_2.json"}));
  EXPECT_EQ(question_files(folder.path(), "nq", Part::test),
            std::vector{folder / "nq/nq_QA_dev.json"});
}

TEST_F(Questions, TheLossCoversTheAnswerAndItsEndToken) {
  const Sample sample =
      open({.train = {{letters('a', 1)}}, .answer_loss_only = true, .neighbour_tokens = 8})
          ->sample(0);
  EXPECT_EQ(tokenizer->decode(sample.tokens), "System: S\n\nq a");
  std::vector<float> mask(11, 0);
  mask.resize(14, 1);
  EXPECT_EQ(sample.loss_mask, mask);
  EXPECT_EQ(sample.labels.back(), 256);
  EXPECT_EQ(sample.neighbours.tokens, std::vector<int32_t>(8));
  EXPECT_EQ(sample.neighbours.prompt_length, 12);
  EXPECT_EQ(sample.neighbours.uncut_length, kLength);

  EXPECT_EQ(open({.train = {{letters('a', 1)}}})->sample(0).loss_mask, std::vector<float>(14, 1));
  config.eod_mask_loss = false;
  EXPECT_EQ(open({.train = {{letters('a', 1)}}})->sample(0).loss_mask, std::vector<float>(14, 1));
  follow_megatron();
  EXPECT_EQ(open({.train = {{letters('a', 1)}}})->sample(0).loss_mask, std::vector<float>(20, 1));
}

TEST_F(Questions, EveryRecordIsReachedWhateverTheWeightsAndTheLayout) {
  const QuestionData blend{.train = {{letters('a', 2), 3}, {letters('A', 9), 1}}};
  const QuestionData alone{.train = {{letters('A', 11)}}};
  for (const LoaderOrder& order :
       {LoaderOrder{}, {true, true, 1, 1}, {true, true, 2, 2}, {true, false, 3, 2}}) {
    config.order = order;
    for (const QuestionData& data : {blend, alone}) {
      const std::string read = answers(*open(data), 0, 100);
      EXPECT_EQ(std::set(read.begin(), read.end()).size(), 11) << read;
    }
  }
}

TEST_F(Questions, TheFirstPassIsMegatronsAndTheNextGoesOn) {
  const QuestionData data{.train = {{letters('a', 2), 1}, {letters('A', 6), 1}}};
  config.order.cyclic = true;
  const std::string read = answers(*open(data), 0, 16);
  std::string second = read.substr(8);
  std::ranges::sort(second);
  EXPECT_EQ(second, "ABEFaabb");
  follow_megatron();
  EXPECT_EQ(answers(*open(data), 0, 8), read.substr(0, 8));
}

TEST_F(Questions, MegatronsBlendIsAsLongAsItsSetsAndTheyWrap) {
  follow_megatron();
  const QuestionData data{.train = {{letters('a', 2), 1}, {letters('A', 6), 1}}};
  EXPECT_EQ(answers(*open(data), 0, 8), "aAbBaCbD");

  config.order.cyclic = true;
  const auto cyclic = open(data);
  std::string first = answers(*cyclic, 0, 8);
  std::string second = answers(*cyclic, 8, 8);
  EXPECT_NE(first, second);
  std::ranges::sort(first);
  std::ranges::sort(second);
  EXPECT_EQ(first, "ABCDaabb");
  EXPECT_EQ(second, first);

  const WholePart whole = question_source(data)->open_whole(config, Part::train, {});
  EXPECT_EQ(answers(*whole.source, 0, whole.count), "abABCDEF");
  EXPECT_TRUE(whole.source->sample(8).tokens.empty());
}

}  // namespace
}  // namespace bevatron::test
