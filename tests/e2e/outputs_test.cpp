// No command replaces an output that it is not continuing.

#include "e2e/workspace.h"
#include "support/images.h"

namespace bevatron::test {
namespace {

class Outputs : public ::testing::Test, protected Workspace {
 protected:
  static std::string saving(std::string_view more) {
    return fmt::format("--num-layers 1 --save a --save-interval 2 {}", more);
  }

  /// The command fails, names `parts`, and changes no file.
  void expect_refusal(const std::string& line,
                      std::initializer_list<std::string_view> parts) const {
    const auto before = snapshot(".");
    const Outcome outcome = run(line);
    EXPECT_NE(outcome.status, 0) << line;
    EXPECT_TRUE(mentions(outcome.err, parts)) << line;
    EXPECT_TRUE(snapshot(".") == before) << line;
  }

  std::string entries(std::string_view folder) const {
    return succeed(fmt::format("echo $(ls {})", folder)).out;
  }
};

TEST_F(Outputs, AnotherRunIsRefusedTheFolder) {
  train("other", "--num-layers 1 --save other --save-interval 8 --exit-interval 1");
  train("first", saving(""));
  for (const char* change :
       {"--seed 5", "--train-iters 9 --keep-last-checkpoints 1", "--lr 0.01", "--load other",
        "--load other --finetune", "--load a --finetune", "--load ./a/ --finetune",
        "--pretrained-checkpoint other", "--load a/iter_0000004", "--seed 5 --nproc 2"}) {
    expect_refusal(command("second", saving(change)), {"--save a", "--overwrite"});
  }
  expect_refusal(command("second", saving("--seed 5")), {"no --seed", "has --seed 5", "--load a"});
}

TEST_F(Outputs, AnExportOrADamagedCheckpointAlsoOccupiesTheFolder) {
  train("first", saving("--exit-interval 2"));
  for (const std::string format : {"hf", "megatron", "native"}) {
    succeed(fmt::format("bevatron convert --load a --save {0} --to {0}", format));
    expect_refusal(command("second", saving("--lr 1 --save " + format)), {"--overwrite"});
  }
  write("a/iter_0000002/checkpoint.json", "{");
  expect_refusal(command("second", saving("")), {"cannot be opened", "--overwrite"});
}

TEST_F(Outputs, TheSameCommandContinuesItsRun) {
  train("base", "--num-layers 1 --save base --save-interval 8 --exit-interval 1");
  int runs = 0;
  for (const char* start : {"", "--overwrite", "--load base", "--pretrained-checkpoint base",
                            "--load base --finetune --no-load-optim --no-load-rng --seed 5"}) {
    SCOPED_TRACE(start);
    const std::string name = std::to_string(++runs);
    const Metrics expected = train("whole" + name, fmt::format("--num-layers 1 {}", start));
    const std::string flags = saving(fmt::format("--save run{} --exit-interval 3 {}", name, start));
    train(name, flags);
    train(name, flags);
    expect_same_training(train(name, flags), expected, 0);
    EXPECT_EQ(train(name, flags).steps.size(), expected.steps.size());
  }
}

TEST_F(Outputs, ARestartKeepsTheOptimizerThatTheSameCommandSaved) {
  const std::string flags = saving("--load a --no-load-optim --exit-interval 4");
  train("parts", flags);
  expect_same_training(train("parts", flags), train("whole", "--num-layers 1 --exit-interval 8"),
                       0);
}

TEST_F(Outputs, ARerunMayHaveAnotherLayoutAndOutliveItsBase) {
  train("base", "--num-layers 1 --save base --save-interval 8 --exit-interval 1");
  const Metrics expected = train("whole", "--num-layers 1 --load base --finetune");
  train("run", saving("--load base --finetune --exit-interval 4"));
  std::filesystem::remove_all(path() / "base");
  expect_same_training(
      train("run", saving("--load base/ --finetune --nproc 2 --tensor-model-parallel-size 2")),
      expected, 1e-4);
}

TEST_F(Outputs, ARerunFromOtherWeightsIsAnotherRun) {
  for (const std::string format : {"native", "hf"}) {
    const auto make_base = [&](int seed) {
      succeed("rm -rf base made");
      train("base",
            fmt::format("--num-layers 1 --save made --save-interval 8 --exit-interval 1 --seed {}",
                        seed));
      succeed("bevatron convert --load made --save base --to " + format);
    };
    const std::string flags = saving("--load base --finetune --exit-interval 2 --save " + format);
    make_base(1);
    train("run", flags);
    make_base(2);
    expect_refusal(command("run", flags), {"other weights than base"});
  }
}

TEST_F(Outputs, AFinishedRunNeedsNoOptimizerToBeRunAgain) {
  train("run", saving("--no-save-optim"));
  EXPECT_EQ(train("run", saving("--no-save-optim")).steps.size(), 8U);
}

TEST_F(Outputs, OverwriteLeavesNothingOfTheOldRunOnceTheNewOneHasSaved) {
  train("first", saving(""));
  write("a/notes.txt", "mine");
  const auto before = snapshot("a");
  failure(saving("--overwrite --data-path absent"));
  EXPECT_TRUE(snapshot("a") == before);

  train("back", saving("--overwrite --load a/iter_0000004 --exit-interval 5"));
  EXPECT_EQ(entries("a"),
            "iter_0000002 iter_0000004 iter_0000005 latest_checkpointed_iteration.txt notes.txt\n");
  const Metrics again = train("again", saving("--overwrite --save-interval 3 --exit-interval 3"));
  EXPECT_EQ(again.column("iteration"), (std::vector<double>{1, 2, 3}));
  EXPECT_EQ(entries("a"), "iter_0000003 latest_checkpointed_iteration.txt notes.txt\n");
}

TEST_F(Outputs, OverwriteStartsTheSameRunAgain) {
  train("first", saving(""));
  expect_same_training(train("second", saving("--overwrite")), metrics("first"), 0);
}

TEST_F(Outputs, ACommandThatAlwaysOverwritesNeverDeletesItsOwnRun) {
  const std::string flags = saving("--overwrite --exit-interval 2");
  train("first", flags);
  succeed("mkdir moved && cp data_text_document.* moved");
  expect_refusal(command("second", flags + " --data-path moved/data_text_document"),
                 {"--data-path moved", "even --overwrite keeps it", "--load a"});
  succeed(
      "bevatron preprocess --input text.txt --output-prefix data --tokenizer-type ByteTokenizer "
      "--overwrite");
  const auto before = snapshot("a");
  EXPECT_TRUE(mentions(failure(flags, 2), {"had other data"}));
  EXPECT_TRUE(snapshot("a") == before);
  EXPECT_EQ(train("third", flags + " --lr 0.5").column("iteration"), (std::vector<double>{1, 2}));
  write("a/iter_0000002/checkpoint.json", "{");
  expect_refusal(command("second", flags + " --lr 0.5"), {"cannot be opened", "remove this one"});
}

TEST_F(Outputs, ARunThatLoadedItsOwnFolderContinuesWithoutSayingSo) {
  train("run", saving("--load a --exit-interval 2"));
  EXPECT_EQ(train("run", saving("--exit-interval 2")).column("iteration"),
            (std::vector<double>{1, 2, 3, 4}));
}

TEST_F(Outputs, ARerunNeverRestartsTheOptimizerUnasked) {
  const std::string flags = saving("--no-load-optim --no-save-optim --exit-interval 2");
  train("run", flags);
  EXPECT_TRUE(mentions(failure(flags), {"no optimizer state"}));
  EXPECT_EQ(train("run", flags + " --load a").steps.size(), 4U);
}

TEST_F(Outputs, TheSameWordsWithOtherSettingsAreAnotherRun) {
  const std::string line =
      "bevatron train --mock-data --vocab-size 32 --num-layers 1 --hidden-size 8 --seq-length 8 "
      "--num-attention-heads 1 --micro-batch-size 2 --lr 0.01 --lr-decay-style constant "
      "--train-iters 4 --eval-iters 0 --save-interval 2 --exit-interval 2 ";
  succeed(line + "--save a");
  expect_refusal(line + "--save a --nproc 2",
                 {"the global batch size: saved 2, given 4", "--load a"});

  const std::string configured = line + "--save b --deepspeed --deepspeed_config ds.json";
  write("ds.json", R"({"gradient_clipping": 1.0})");
  succeed(configured);
  write("ds.json", R"({"gradient_clipping": 0.5})");
  expect_refusal(configured, {"ds.json has other contents"});
  succeed(configured + " --load b");
}

TEST_F(Outputs, AMissingLoadIsAnErrorUnlessItIsTheFolderToSaveTo) {
  train("first", saving("--load ./a --exit-interval 2"));
  create_folder(path() / "empty");
  for (const char* flags :
       {"", "--save a --save-interval 2", "--save b --save-interval 2", "--pretrained-checkpoint a",
        "--skip-train --save aa --save-interval 2"}) {
    expect_refusal(command("second", fmt::format("--load aa {}", flags)),
                   {"--load aa does not exist"});
  }
  expect_refusal(command("second", "--load empty"), {"--load empty holds no checkpoint"});
}

TEST_F(Outputs, PreprocessKeepsADataSetOfOtherTokens) {
  const std::string preprocess =
      "bevatron preprocess --output-prefix data --tokenizer-type ByteTokenizer --input ";
  succeed("chmod 600 data_text_document.* && head -n 20 text.txt >start.txt");
  const Path tokens = path() / "data_text_document.bin";
  const auto written = std::filesystem::last_write_time(tokens);
  succeed(preprocess + "text.txt --append-eod");
  EXPECT_EQ(std::filesystem::last_write_time(tokens), written);
  for (const char* other :
       {"text.txt", "start.txt --append-eod", "text.txt start.txt --append-eod"}) {
    expect_refusal(preprocess + other, {"data_text_document", "--overwrite"});
  }

  write("ab.jsonl", "{\"text\": \"a\"}\n{\"text\": \"b\"}\n");
  succeed(preprocess + "ab.jsonl --overwrite");
  EXPECT_EQ(succeed("stat -c '%a %s' data_text_document.bin").out, "600 4\n");
  write("joined.txt", "ab");  // The same tokens in other documents.
  expect_refusal(preprocess + "joined.txt", {"--overwrite"});
}

TEST_F(Outputs, OverwriteReplacesAnImageSetButNoOtherFolder) {
  write("0.png", png_file(4, 4, 0));
  const std::string record =
      R"({"image": "0.png", "conversations": [{"from": "human", "value": "?"}, {"from": "gpt", "value": "!"}]})"
      "\n";
  write("one.jsonl", record);
  write("two.jsonl", record + record);
  const std::string preprocess =
      "bevatron preprocess --image-folder . --output-prefix set --input ";
  succeed(preprocess + "one.jsonl");
  expect_refusal(preprocess + "two.jsonl", {"--overwrite"});
  succeed(preprocess + "two.jsonl --overwrite");
  EXPECT_TRUE(mentions(succeed("bevatron inspect set").out, {" 2 ", "no fault"}));
  write("set/notes.txt", "mine");
  expect_refusal(preprocess + "one.jsonl --overwrite", {"set exists"});
}

TEST_F(Outputs, ConvertOverwritesACheckpointButNotItsSourceOrOtherFiles) {
  train("first", saving("--exit-interval 2"));
  succeed("bevatron convert --load a --save out --to hf --max-shard-bytes 20000");
  write("out/README.md", "mine");
  expect_refusal("bevatron convert --load a --save out --to native", {"--overwrite"});
  succeed("bevatron convert --load a --save out --to native --overwrite");
  EXPECT_EQ(entries("out | LC_ALL=C sort"),
            "README.md iter_0000002 latest_checkpointed_iteration.txt\n");
  succeed("bevatron inspect out");
  expect_refusal("bevatron convert --load a --save a --to hf --overwrite", {"being converted"});
}

TEST_F(Outputs, ASideFileReplacesOnlyItsOwnKind) {
  train("first", saving("--exit-interval 2"));
  const std::string training = command("second", "--num-layers 1 --exit-interval 1");
  for (const std::string& writer :
       {training + " --trace-file ", std::string("bevatron report first.jsonl --output "),
        std::string("bevatron generate --load a --prompt x --tokens 1 --logits-file ")}) {
    write("mine.html", "<!DOCTYPE html>");
    expect_refusal(writer + "mine.html", {"mine.html exists", "--overwrite"});
    succeed(writer + "mine.html --overwrite");
    succeed(writer + "mine.html");
  }
  write("trace.1", "mine");
  expect_refusal(training + " --nproc 2 --trace-file trace", {"trace.1 exists"});
  expect_refusal(training + " --trace-file data_text_document.bin --overwrite", {"--data-path"});
  expect_refusal(training + " --trace-file new --metrics-file new", {"--metrics-file"});
  expect_refusal(training + " --metrics-file data_text_document.idx", {"not a file of metrics"});
  expect_refusal("bevatron report first.jsonl --output first.jsonl --overwrite", {"input"});
}

TEST_F(Outputs, RetroReplacesItsWorkOnlyWhenToldTo) {
  const std::string build =
      "bevatron retro build --retro-project-dir p --data-path data_text_document --split 1 "
      "--tokenizer-type ByteTokenizer --retro-lexical-size 16 --retro-gpt-chunk-length ";
  const std::string query =
      "bevatron retro query --retro-project-dir p --seq-length 32 --global-batch-size 2 "
      "--train-iters 2 --eval-iters 0 --retro-query-num-neighbors-save ";
  succeed(build + "32");
  succeed(query + "2");
  for (const std::string& other :
       {query + "3", build + "32 --retro-index-add-load-fraction 0.5", build + "16"}) {
    expect_refusal(other, {"--overwrite"});
    succeed(other + " --overwrite");
    succeed(other);
  }
}

}  // namespace
}  // namespace bevatron::test
