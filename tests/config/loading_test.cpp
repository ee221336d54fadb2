#include "config/command_lines.h"
#include "config/model_settings.h"

namespace bevatron {
namespace {

using test::flags_of;
using test::mentions;
using test::text_files;

constexpr std::string_view kLlama =
    "--swiglu --normalization RMSNorm --disable-bias-linear --position-embedding-type rope "
    "--num-key-value-heads 2 --hidden-dropout 0.2 --max-position-embeddings 32 "
    "--make-vocab-size-divisible-by 8";

class Loading : public ::testing::Test {
 protected:
  Loading() { test::save_run(saved, run, 5); }

  /// A run that says nothing about its model or tokenizer.
  TrainConfig resume(const std::string& more) {
    const std::string line = "--micro-batch-size 1 --train-iters 9 --lr 1 --mock-data ";
    return train_config(flags_of(line + more), 1, recorded.log());
  }
  std::string load() const { return "--load " + run.string() + " "; }

  void damage(const char* iteration) const {
    for (const auto& file : std::filesystem::directory_iterator(run / iteration)) {
      if (file.is_regular_file()) std::filesystem::resize_file(file, 3);
    }
  }

  test::TempFolder folder;
  Path run = folder / "run";
  TrainConfig saved = test::small_run(kLlama);
  test::RecordedLog recorded;
};

TEST_F(Loading, SuppliesWhatFlagsLeaveOut) {
  const TrainConfig config = resume(load());
  EXPECT_EQ(config.model, saved.model);
  EXPECT_EQ(config.schedule.seq_length, 16);
  EXPECT_EQ(config.tokenizer.kind, TokenizerKind::byte);
  EXPECT_EQ(config.load.candidates, std::vector<Path>{run / "iter_0000005"});
  EXPECT_FALSE(config.load.weights_only);
  EXPECT_EQ(recorded.warnings, "");
}

TEST_F(Loading, TheRunsOwnFlagsRaiseNoWarning) {
  EXPECT_EQ(test::small_run(load().append(kLlama), 1, recorded.log()).model, saved.model);
  EXPECT_EQ(recorded.warnings, "");
}

TEST_F(Loading, AFlagThatContradictsAShapeIsAnError) {
  EXPECT_TRUE(mentions(test::usage_error_of([&] {
                         resume(load() +
                                "--hidden-size 64 --num-attention-heads 8 --add-qkv-bias "
                                "--normalization LayerNorm --squared-relu");
                       }),
                       {"5 problems", "--hidden-size asks for 64", "has 96", "iter_0000005",
                        "--num-attention-heads", "--add-qkv-bias", "has RMSNorm", "has SwiGLU"}));
}

TEST_F(Loading, AnyOtherConflictIsAWarning) {
  const ModelSpec model = resume(load() + "--rotary-base 1000000 --hidden-dropout 0").model;
  EXPECT_EQ(model.rotary.base, 1e6);
  EXPECT_EQ(model.hidden_dropout, 0);
  EXPECT_TRUE(mentions(recorded.warnings,
                       {"--rotary-base asks for 1000000", "has 10000; the flag wins", "has 0.2"}));
}

TEST_F(Loading, UseCheckpointArgsOutranksAllButSizesAndEpsilon) {
  ModelSpec expected = saved.model;
  expected.norm.epsilon = 0.5;
  EXPECT_EQ(resume(load() + "--use-checkpoint-args --rotary-base 7 --normalization LayerNorm "
                            "--hidden-dropout 0 --norm-epsilon 0.5")
                .model,
            expected);
  EXPECT_TRUE(mentions(recorded.warnings, {"the checkpoint wins"}));
}

TEST_F(Loading, TheVocabularyMayExceedTheTokenizersButNotFallShort) {
  const std::string null_tokenizer = load() + "--tokenizer-type NullTokenizer --vocab-size ";
  const TrainConfig config = resume(null_tokenizer + "100");
  EXPECT_EQ(config.model.vocab_size, 257);
  EXPECT_EQ(config.data.eod, 100);
  EXPECT_TRUE(mentions(test::usage_error_of([&] { resume(null_tokenizer + "300"); }),
                       {"301 ids", "only 257"}));
}

TEST_F(Loading, PassesOverDamageButNeverStartsFreshOverIt) {
  test::save_run(saved, run, 6);
  damage("iter_0000006");
  EXPECT_EQ(resume(load()).load.candidates, std::vector<Path>{run / "iter_0000005"});
  EXPECT_TRUE(mentions(recorded.warnings, {"iter_0000006"}));
  damage("iter_0000005");
  EXPECT_TRUE(mentions(test::error_of([&] { test::small_run(load()); }),
                       {"no checkpoint in", "iter_0000006"}));
}

TEST_F(Loading, AnEmptyFolderStartsFreshOnlyWhereTheRunSavesAndNoCheckpointIsDemanded) {
  const std::string absent = folder / "nothing";
  EXPECT_TRUE(mentions(test::error_of([&] { test::small_run("--load " + absent); }),
                       {"nothing does not exist", "--save"}));
  const std::string nothing = fmt::format("--load {0} --save {0}/ --save-interval 1", absent);
  EXPECT_TRUE(test::small_run(nothing, 1, recorded.log()).load.candidates.empty());
  EXPECT_TRUE(mentions(recorded.info, {"starts from random weights"}));
  for (const char* demand : {" --finetune", " --exit-on-missing-checkpoint"}) {
    EXPECT_TRUE(mentions(test::error_of([&] { test::small_run(nothing + demand); }),
                         {"nothing does not exist", demand}));
  }
}

TEST_F(Loading, ThePretrainedCheckpointServesOnlyUntilTheRunHasItsOwn) {
  const Path own = folder / "own";
  const std::string line =
      fmt::format("--pretrained-checkpoint {0} --load {1} --save {1} --save-interval 1",
                  run.string(), own.string());
  EXPECT_TRUE(resume(line).load.weights_only);
  test::save_run(saved, own, 1);
  const LoadConfig later = resume(line).load;
  EXPECT_FALSE(later.weights_only);
  EXPECT_EQ(later.candidates, std::vector<Path>{own / "iter_0000001"});
}

TEST_F(Loading, EvalCoversAllDataUnlessAPartIsPicked) {
  const auto eval = [&](const char* more) {
    return eval_config(flags_of(load() + more, Command::eval), 1, {});
  };
  const EvalConfig whole = eval("--data-path d");
  EXPECT_EQ(whole.part, Part::valid);
  EXPECT_EQ(text_files(whole).split, (PerPart<double>{0, 1, 0}));
  EXPECT_EQ(whole.data.seq_length, 16);
  EXPECT_EQ(text_files(eval("--data-path d --split 8,1,1")).split, (PerPart<double>{8, 1, 1}));
  EXPECT_EQ(eval("--data-path d --split 8,1,1 --part test").part, Part::test);
  EXPECT_EQ(eval("--test-data-path d").part, Part::test);
  EXPECT_TRUE(mentions(test::usage_error_of([&] { eval("--data-path d --split 1,1 --part test"); }),
                       {"no test data"}));
}

TEST_F(Loading, GenerateReadsItsSamplingFlags) {
  const GenerateConfig config = generate_config(
      flags_of(
          load() + "--prompt hi --tokens 9 --temperature 0 --top-k 4 --top-p 0.5 --bf16 --json",
          Command::generate),
      {});
  EXPECT_EQ(config.engine.model, saved.model);
  EXPECT_EQ(config.engine.dtype, DType::bf16);
  EXPECT_EQ(config.request.conversation.back().content, "hi");
  const Sampling& sampling = config.request.sampling;
  EXPECT_TRUE(config.request.max_tokens == 9 && sampling.temperature == 0 && sampling.top_k == 4 &&
              sampling.top_p == 0.5 && config.json);
  EXPECT_TRUE(mentions(
      test::usage_error_of([] { generate_config(flags_of("--top-p 0", Command::generate), {}); }),
      {"--top-p 0", "--prompt is missing", "--load is missing"}));
}

TEST_F(Loading, AnImportedModelKeepsItsDropoutUnlessAFlagGivesAnother) {
  const CheckpointInfo imported{.format = CheckpointFormat::hugging_face, .model = saved.model};
  const Flags flags = flags_of("--attention-dropout 0");
  Findings findings(flags);
  const ModelSpec model = read_model(flags, &imported, 257, 16, findings);
  findings.finish(recorded.log());
  EXPECT_EQ(model.hidden_dropout, 0.2);
  EXPECT_EQ(model.attention_dropout, 0);
  EXPECT_TRUE(mentions(recorded.info, {"--hidden-dropout is 0.2"}));
  EXPECT_EQ(recorded.warnings, "");
}

TEST_F(Loading, ASlidingWindowIsTheDefaultLengthButNoLimit) {
  CheckpointInfo imported{.format = CheckpointFormat::hugging_face, .model = saved.model};
  imported.model.attention_window = 8;
  const Flags flags = flags_of("");
  Findings findings(flags);
  EXPECT_EQ(read_seq_length(flags, &imported, findings), 8);
  EXPECT_EQ(read_model(flags, &imported, 257, 9, findings).attention_window, 8);
  EXPECT_TRUE(findings.clean());
}

}  // namespace
}  // namespace bevatron
