// A resumed run reads on in its data, and takes other data only under --new-data.

#include <set>
#include <sstream>

#include "e2e/workspace.h"
#include "support/images.h"

namespace bevatron::test {
namespace {

using Rows = std::vector<std::string>;

/// The sets s, t and u have 200 documents of four tokens each: the ids from 1000, 2000 and 3000 on,
/// in order. So no two samples of an epoch share a token.
class NewData : public ::testing::Test, protected Workspace {
 protected:
  NewData() {
    make_set("s", 1000);
    make_set("t", 2000);
    make_set("u", 3000);
  }

  void make_set(const std::string& name, int first) const {
    std::string text;
    for (int id = first; id < first + 800; ++id)
      text += fmt::format("{}{}", id, id % 4 == 3 ? "\n\n" : " ");
    write("ids.txt", text);
    succeed(fmt::format(
        "rm -f {0}.* && bevatron preprocess --input ids.txt --output-prefix {0} --tokenizer-type "
        "NullTokenizer "
        "--vocab-size 4000 && mv {0}_text_document.bin {0}.bin && mv {0}_text_document.idx {0}.idx",
        name));
  }

  static std::string flags(std::string_view more) {
    return fmt::format(
        "--tokenizer-type NullTokenizer --vocab-size 4000 --data-path s --split 1 --seq-length 4 "
        "--num-layers 1 --hidden-size 4 --num-attention-heads 1 --micro-batch-size 10 --lr 0.01 "
        "--lr-decay-style constant --train-iters 19 --eval-iters 0 --threads 1 --save r --load r "
        "--save-interval 100 {}",
        more);
  }

  /// Trains up to iteration `stop`, and returns the samples that `batches` shows for those steps.
  Rows advance(int from, int stop, std::string_view more) const {
    Rows rows = shown(stop - from, more);
    succeed(fmt::format("bevatron train {} --exit-interval {}", flags(more), stop));
    return rows;
  }

  Rows shown(int steps, std::string_view more) const {
    std::istringstream lines(
        succeed(fmt::format("bevatron batches --resumed --count {} {}", steps, flags(more))).out);
    Rows rows;
    for (std::string line; std::getline(lines, line);) {
      if (line.starts_with("  sample")) rows.push_back(line.substr(line.find("):") + 2));
    }
    return rows;
  }

  static int first_id(const std::string& row) {
    return std::stoi(row.substr(row.find_first_of("0123456789")));
  }

  static Rows between(Rows rows, int least, int end) {
    std::erase_if(rows,
                  [&](const auto& row) { return first_id(row) < least || first_id(row) >= end; });
    return rows;
  }

  static Rows joined(Rows first, const Rows& second) {
    first.insert(first.end(), second.begin(), second.end());
    return first;
  }

  static size_t documents_in(const Rows& rows) {
    std::set<int> ids;
    for (const std::string& row : rows) ids.insert(first_id(row));
    return ids.size();
  }

  static bool starts_with(const Rows& whole, const Rows& start) {
    return !start.empty() && start.size() <= whole.size() &&
           std::equal(start.begin(), start.end(), whole.begin());
  }

  void expect_refusal(const std::string& line, std::string_view reason) const {
    const Outcome outcome = run(line);
    EXPECT_EQ(outcome.status, 2) << line;
    EXPECT_TRUE(mentions(outcome.err, {reason, "--new-data"})) << line;
  }
};

TEST_F(NewData, EveryChangeIsRefusedByName) {
  const std::string blend = "--data-path 1 s 1 t ";
  advance(0, 4, blend);
  const auto before = snapshot("r");
  for (const auto& [change, reason] : std::map<std::string, std::string>{
           {"--data-path 1 s 1 u", "the training data: saved s t, given s u"},
           {"--data-path 1 t 1 s", "the training data"},
           {"--data-path 1 s 3 t", "weights of the blend: saved 0.5,0.5, given 0.25,0.75"},
           {"--data-path s t", "weights of the blend"},
           {"--split 9,1", "--split: saved 1,0,0, given 0.9,0.1,0"},
           {"--seq-length 3", "--seq-length: saved 4, given 3"},
           {"--seed 5", "--seed: saved 1234, given 5"},
           {"--dataloader-type cyclic", "saved single, given cyclic"},
           {"--vocab-size 3999", "other tokens"}}) {
    expect_refusal("bevatron train " + flags(blend + change), reason);
  }
  make_set("t", 3000);  // Of the same size, with the same index.
  expect_refusal("bevatron train " + flags(blend), "s t has other contents");
  EXPECT_TRUE(snapshot("r") == before);
}

TEST_F(NewData, SetsThatAreOnlyDividedOtherwiseHaveNoOtherContents) {
  const std::string blend = "--data-path 1 s 1 t --split 8,2 --eval-iters 1 ";
  advance(0, 4, blend);
  for (const auto& [change, reason] : std::map<std::string, std::string>{
           {"--split 7,3", "--split: saved"}, {"--data-path 1 s 3 t", "weights of the blend"}}) {
    const std::string error = run("bevatron train " + flags(blend + change)).err;
    EXPECT_TRUE(mentions(error, {reason}));
    EXPECT_EQ(error.find("other contents"), std::string::npos) << error;
  }
  make_set("t", 3000);
  expect_refusal("bevatron train " + flags(blend + "--split 7,3"), "has other contents");
}

TEST_F(NewData, TheLoaderCannotChange) {
  advance(0, 4, "");
  expect_refusal("bevatron train " + flags("--dataloader-type cyclic --new-data"),
                 "the loader that it had");
}

TEST_F(NewData, AnExportToMegatronKeepsItsOrderWhenLengthened) {
  const Rows planned = shown(19, "");
  const Rows first = advance(0, 4, "");
  succeed("mv r made && bevatron convert --load made --save r --to megatron");
  EXPECT_EQ(joined(first, shown(15, "--train-iters 190")), planned);
}

TEST_F(NewData, AVocabularyOfTheSameSizeIsRefused) {
  const std::string bytes = "--num-layers 1 --save r --load r --save-interval 1 --exit-interval 1 ";
  train("run", bytes);
  expect_refusal(command("run", bytes + "--tokenizer-type NullTokenizer --vocab-size 256"),
                 "other tokens");
}

TEST_F(NewData, DataMayMoveAndWeightsMayBeScaled) {
  const Rows expected = shown(8, "--data-path 1 s 3 t");
  const Rows first = advance(0, 4, "--data-path 1 s 3 t");
  succeed("mkdir away && mv s.* away");
  EXPECT_EQ(joined(first, advance(4, 8, "--data-path 0.1 away/s 0.3 t --split 50,0,0")), expected);
}

TEST_F(NewData, ALongerRunKeepsItsOrderAndFinishesTheEpochFirst) {
  for (const std::string data :
       {"", "--data-path 1 s 1 t", "--data-path s t", "--dataloader-type cyclic",
        "--data-path 1 s 1 t --dataloader-type cyclic"}) {
    SCOPED_TRACE(data);
    succeed("rm -rf r");
    const Rows planned = shown(19, data);
    const Rows first = advance(0, 4, data);
    const std::string longer = data + " --train-iters 190";
    const Rows second = advance(4, 10, longer);
    const Rows all = joined(joined(first, second), shown(180, longer));
    EXPECT_TRUE(starts_with(all, planned));
    const Rows of_s = between(all, 1000, 2000);
    EXPECT_EQ(documents_in({of_s.begin(), of_s.begin() + 190}), 190U);
  }
}

TEST_F(NewData, TheEpochsThatALongerRunAddsAreWholeAndEachHasItsOwnOrder) {
  advance(0, 4, "");
  const Rows rest = shown(60, "--train-iters 190");
  const Rows second(rest.begin() + 159, rest.begin() + 358);
  const Rows third(rest.begin() + 358, rest.begin() + 557);
  EXPECT_EQ(documents_in(second), 199U);
  EXPECT_EQ(documents_in(third), 199U);
  EXPECT_NE(second, third);
}

TEST_F(NewData, TrainingReadsWhatIsShown) {
  succeed("bevatron train " + flags("--save whole --load whole --metrics-file whole.jsonl"));
  succeed("bevatron train " + flags("--exit-interval 4 --metrics-file parts.jsonl"));
  succeed("bevatron train " +
          flags("--train-iters 190 --exit-interval 12 --metrics-file parts.jsonl"));
  // A change after which the one set just goes on.
  succeed("bevatron train " + flags("--data-path 1 s 1 s --new-data --metrics-file parts.jsonl"));
  expect_same_training(metrics("parts"), metrics("whole"), 0);
}

TEST_F(NewData, ALengthenedOrChangedRunResumesExactlyOnSeveralRanks) {
  const std::string changed =
      "--data-path 1 s 1 t --train-iters 50 --new-data --global-batch-size 10 ";
  advance(0, 4, "--train-iters 5");
  succeed("cp -r r whole && bevatron train " +
          flags(changed + "--save whole --load whole --metrics-file whole.jsonl"));
  succeed("bevatron train " + flags(changed + "--exit-interval 25 --metrics-file parts.jsonl"));
  succeed("bevatron train " +
          flags(changed + "--nproc 2 --micro-batch-size 5 --metrics-file parts.jsonl"));
  EXPECT_EQ(metrics("parts").steps.size(), 46U);
  for (size_t step = 0; step < 46; ++step) {
    EXPECT_NEAR(metrics("parts").steps.at(step).at("loss"),
                metrics("whole").steps.at(step).at("loss"), 1e-4);
  }
}

TEST_F(NewData, EachSetGoesOnFromWhereItWas) {
  for (const std::string loader : {"single", "cyclic"}) {
    succeed("rm -rf r");
    const std::string order = " --dataloader-type " + loader;
    const Rows of_s = shown(19, order);
    Rows read = advance(0, 3, order);
    read = joined(read, advance(3, 6, "--data-path 1 t 2 s --new-data" + order));
    read = joined(read, advance(6, 8, "--data-path 1 t 2 s" + order));
    read = joined(read, advance(8, 11, "--data-path u t --new-data" + order));
    read = joined(read, advance(11, 15, "--data-path 1 s 1 t --new-data" + order));
    EXPECT_EQ(documents_in(read), 150U);
    EXPECT_TRUE(starts_with(of_s, between(read, 1000, 2000)));
    EXPECT_NEAR(between(read, 1000, 2000).size(), 30 + 33 + 20, 1);
    EXPECT_NEAR(between(read, 3000, 4000).size(), 15, 1);
  }
}

TEST_F(NewData, AnotherSplitNeitherRepeatsNorTrainsOnWhatItHoldsOut) {
  const Rows first = advance(0, 4, "--split 1,1 --train-iters 9");
  const Rows grown = advance(4, 8, "--split 3,1 --new-data");
  EXPECT_EQ(documents_in(joined(first, grown)), 80U);
  EXPECT_NEAR(between(grown, 1400, 1600).size(), 13, 1);
  for (const std::string& row : shown(11, "--split 1,3 --new-data")) {
    EXPECT_LT(first_id(row), 1200) << row;
    EXPECT_LT(first_id(row.substr(row.find_last_not_of(" \"") - 3)), 1200) << row;
  }
}

TEST_F(NewData, OtherRecordsBeginTheirFirstEpoch) {
  const auto write_records = [&](int count) {
    std::string text;
    for (int n = 0; n < count; ++n)
      text += fmt::format(R"({{"instruction": "{}", "output": "x"}})"
                          "\n",
                          n);
    write("records.jsonl", text);
  };
  const std::string tuning =
      "bevatron train --dataset LLama-SFT --train-data records.jsonl --sft-template plain --epochs "
      "1 "
      "--keep-last --tokenizer-type ByteTokenizer --seq-length 16 --num-layers 1 --hidden-size 4 "
      "--num-attention-heads 1 --micro-batch-size 2 --lr 0.01 --lr-decay-style constant --save r "
      "--load r --metrics-file run.jsonl --exit-interval 2";
  write_records(10);
  succeed(tuning);
  expect_refusal(tuning + " --seed 5", "--seed");
  EXPECT_TRUE(mentions(run(tuning + " --micro-batch-size 5 --new-data").err,
                       {"--global-batch-size 2, not 5"}));
  write_records(5);
  expect_refusal(tuning, "10 training records");
  succeed(tuning + " --new-data");
  succeed(tuning);
  EXPECT_EQ(metrics("run").column("consumed_samples"), (std::vector<double>{2, 4, 6, 8, 9}));
}

TEST_F(NewData, ImageSetsGoOnFromWhereTheyWere) {
  write("0.png", png_file(4, 4, 0));
  const auto make_images = [&](const std::string& name, int first) {
    std::string text;
    for (int n = first; n < first + 60; ++n) {
      text += fmt::format(
          R"({{"image": "0.png", "conversations": [{{"from": "human", "value": "?"}}, {{"from": "gpt", "value": "#{}"}}]}})"
          "\n",
          n);
    }
    write("in.jsonl", text);
    succeed("bevatron preprocess --input in.jsonl --image-folder . --overwrite --output-prefix " +
            name);
  };
  make_images("a", 100);
  make_images("b", 200);
  write("both.yaml", "splits: {train: {datasets: [{path: b}, {path: a}]}}");
  const std::string vision =
      "--tokenizer-type ByteTokenizer --sft-template plain --vision-model-type clip "
      "--vision-num-layers 1 --vision-hidden-size 4 --vision-ffn-hidden-size 4 "
      "--vision-num-attention-heads 1 --img-h 4 --img-w 4 --patch-dim 2 --seq-length 32 "
      "--data-path ";
  const auto answers = [](Rows rows) {
    for (std::string& row : rows) row.erase(0, row.find('#'));
    return rows;
  };
  const Rows of_a = answers(shown(6, vision + "a"));
  Rows read = answers(advance(0, 2, vision + "a"));
  expect_refusal("bevatron train " + flags(vision + "both.yaml"), "the training data");
  read = joined(read, answers(advance(2, 4, vision + "both.yaml --new-data")));
  read = joined(read, answers(advance(4, 6, vision + "a --new-data")));
  EXPECT_TRUE(starts_with(of_a, between(read, 100, 200)));
  EXPECT_FALSE(between(read, 200, 300).empty());
  make_images("a", 300);
  expect_refusal("bevatron train " + flags(vision + "a"), "other contents");
}

}  // namespace
}  // namespace bevatron::test
