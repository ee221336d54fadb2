// Every flag of Megatron-LM's parser, and what is said of those that a run cannot have.

#include <algorithm>

#include "config/command_lines.h"
#include "config/data_settings.h"
#include "config/findings.h"
#include "config/flags/flag_table.h"
#include "config/flags/other_names.h"
#include "config/flags/suggestions.h"

namespace bevatron {
namespace {

using test::flags_of;
using test::mentions;

struct UpstreamFlag {
  std::string name;
  std::string count;   ///< argparse's nargs.
  std::string preset;  ///< "-" for none.
  std::vector<std::string> choices;
};

std::vector<UpstreamFlag> upstream_flags() {
  const std::string text =
      test::contents_of(test::source_path("tests/fixtures/megatron_flags/flags.tsv"));
  std::vector<UpstreamFlag> flags;
  for (const std::string_view line : split_words(text, "\n")) {
    const std::vector<std::string_view> fields = split_words(line, "\t");
    const std::vector<std::string_view> choices = split_words(fields.at(3) == "-" ? "" : fields[3]);
    flags.push_back({std::string(fields[0]),
                     std::string(fields[1]),
                     std::string(fields[2]),
                     {choices.begin(), choices.end()}});
  }
  return flags;
}

std::string faults_of(std::string_view line, Command command = Command::train) {
  return join_words(flags_of(line, command).problems(), "\n");
}

TEST(MegatronsFlags, AreAllKnownWithTheirCountsOfValues) {
  const std::vector<UpstreamFlag> flags = upstream_flags();
  ASSERT_GT(flags.size(), 800U);
  for (const UpstreamFlag& flag : flags) {
    const FlagSpec* spec = find_flag(flag.name, Command::train);
    if (spec == nullptr || !spec->commands.contains(Command::train)) {
      ADD_FAILURE() << flag.name << " is no flag of `train`";
    } else if (spec->treatment == Treatment::refused || flag.name == "--lazy-mpu-init") {
      continue;  // The latter took a value in older versions.
    } else if (flag.name == "--step-batch-size-schedule") {
      EXPECT_GT(spec->type.max_words, 1);  // Megatron's own example leaves its value unquoted.
    } else if (const auto count = parse_integer(flag.count)) {
      EXPECT_EQ(spec->type.max_words, *count) << flag.name;
    } else {
      EXPECT_GT(spec->type.max_words, 1) << flag.name;
    }
  }
}

TEST(MegatronsFlags, AreAcceptedAtTheirDefaults) {
  for (const UpstreamFlag& flag : upstream_flags()) {
    // That default is the size of the job in which the list was made.
    if (flag.preset == "-" || flag.name == "--inprocess-active-world-size") continue;
    EXPECT_EQ(faults_of(flag.name + " " + flag.preset), "");
    EXPECT_EQ(faults_of(flag.name + "=" + flag.preset), "");
  }
}

TEST(MegatronsFlags, HaveEachChoiceAcceptedOrRefusedWithAReason) {
  for (const UpstreamFlag& flag : upstream_flags()) {
    for (const std::string& choice : flag.choices) {
      const std::string line = flag.name + " " + choice;
      const std::string faults = faults_of(line);
      EXPECT_TRUE(faults.empty() || faults.starts_with(line + " is refused: ")) << faults;
    }
  }
}

TEST(MegatronsFlags, WithNoEffectTakeOnlyTheirOwnWords) {
  const Flags flags =
      flags_of("--use-flash-attn model --wandb-project name data", Command::finetune);
  EXPECT_EQ(flags.operands(), (std::vector<std::string>{"model", "data"}));
  EXPECT_TRUE(mentions(faults_of("--use-flash-attn false"), {"unexpected word 'false'"}));
  EXPECT_EQ(faults_of("--profile-ranks 0 1 --wandb-project --lazy-mpu-init True"), "");
}

TEST(MegatronsFlags, OfAFeatureThatIsOffDoNotStopARun) {
  test::RecordedLog recorded;
  test::small_run("--tiktoken-pattern v2 --dsa-indexer-topk 8 --qk-clip-alpha 0.3", 1,
                  recorded.log());
  EXPECT_TRUE(mentions(recorded.info, {"--tiktoken-pattern (it applies only with", "--qk-clip)"}));
  EXPECT_TRUE(mentions(test::refusal_of("--tokenizer-type TikTokenizer --tiktoken-pattern v2"),
                       {"--tokenizer-type TikTokenizer is refused"}));
}

TEST(MegatronsFlags, ThatActOnlyInMegatronSayWhatHappensHere) {
  for (const auto& [flag, outcome] : std::initializer_list<std::pair<std::string, std::string>>{
           {"--no-create-attention-mask-in-dataloader", "--reset-attention-mask holds"},
           {"--tokenizer-hf-no-include-special-tokens", "--fim-data"},
           {"--no-save-tokenizer-assets", "always holds a copy"},
           {"--no-use-tokenizer-model-from-checkpoint-args", "always wins"},
           {"--dist-ckpt-strictness log_all", "always refused"}}) {
    test::RecordedLog recorded;
    test::small_run(flag, 1, recorded.log());
    EXPECT_TRUE(mentions(recorded.info, {outcome}));
  }
}

TEST(MegatronsFlags, OfLayersThatTheModelLacksAreOnlyWarnedOf) {
  for (const std::string flag :
       {"--linear-attention-freq", "--activation-func-clamp-value", "--img-h", "--patch-dim"}) {
    test::RecordedLog recorded;
    EXPECT_EQ(test::small_run(flag + " 2", 1, recorded.log()).model, test::small_run("").model);
    EXPECT_TRUE(mentions(recorded.warnings, {flag + " has no effect without"}));
  }
}

TEST(MegatronsFlags, NarrowTheDefaultMlpForSwiGluButNotForQuickGeGlu) {
  EXPECT_EQ(test::small_run("--swiglu").model.ffn_hidden, 256);
  EXPECT_EQ(test::small_run("--quick-geglu").model.ffn_hidden, 4 * 96);
}

TEST(MegatronsFlags, SplitMayKeepItsQuotes) {
  for (const char* split : {"'99,1,0'", "\"99, 1, 0\"", "[99,1]"}) {
    const Flags flags(Command::train, {"--split", split});
    Findings findings(flags);
    EXPECT_EQ(read_split(flags, findings), (PerPart<double>{99, 1, 0})) << split;
  }
}

TEST(Refusals, ComeWithTheUnsetThatGetsPastThem) {
  const std::string text = test::refusal_of(
      "--qk-clip --optimizer soap --cpu-offloading-num-layers=2 --frobnicate 1 --remote-device "
      "none");
  EXPECT_TRUE(mentions(
      text,
      {"bevatron run --unset '--qk-clip --optimizer --cpu-offloading-num-layers --frobnicate'",
       "without --qk-clip: attention's scores are not clipped", "without --optimizer: Adam updates",
       "without --frobnicate: bevatron cannot tell"}));
  EXPECT_EQ(test::refusal_of("--hiden-size 8").find("--unset"), std::string::npos);
  EXPECT_TRUE(mentions(advice_on_obstacles(flags_of("--a';b")),
                       {R"(--unset ''\''--a'\''\'\'''\'';b'\''' SCRIPT)"}));
}

TEST(Refusals, EachSayWhatWouldChange) {
  for (const RefusedFlags& entry : refused_flags()) EXPECT_NE(entry.without, "") << entry.names;
}

TEST(Suggestions, KnowTheNamesOfHuggingFacesTrainers) {
  const std::pair<const char*, const char*> cases[] = {
      {"--learning_rate 1", "did you mean --lr?"},
      {"--learning-rate=1", "did you mean --lr?"},
      {"--model x", "did you mean --load?"},
      {"--lora_r 8", "did you mean --lora-rank?"},
      {"--gradient_accumulation_steps 4", "--global-batch-size? It is the micro batch size x"},
      {"--packing", "never holds padding"},
      {"--tensor_model_paralel_size 2", "--tensor-model-parallel-size?"},
      {"--expert-parallel-size 2", "-parallel-size?"},
  };
  for (const auto& [line, expected] : cases) EXPECT_TRUE(mentions(faults_of(line), {expected}));
  EXPECT_TRUE(mentions(faults_of("--max_length 9", Command::generate), {"--tokens?"}));
  EXPECT_TRUE(mentions(faults_of("--num_train_epochs 2", Command::finetune), {"--epochs?"}));
  EXPECT_TRUE(mentions(faults_of("--model_name_or_path x", Command::finetune), {"that is MODEL"}));
}

TEST(Suggestions, LeadFromNoFlagOfOursToOneOfOurs) {
  for (const OtherNames& entry : other_names()) {
    for (const std::string_view name : split_words(entry.names))
      EXPECT_EQ(find_flag(name, Command::train), nullptr) << name;
    if (entry.ours.empty()) continue;
    const FlagSpec* spec = find_flag(split_words(entry.ours).front(), Command::train);
    EXPECT_TRUE(spec != nullptr && spec->treatment == Treatment::honoured) << entry.ours;
  }
}

TEST(Suggestions, AreNotMadeWhereNoNameIsNear) {
  for (const std::string name : {"--frobnicate", "--push_to_hub", "--x", "--neftune_noise_alpha"})
    EXPECT_EQ(faults_of(name), "unknown flag " + name);
  constexpr std::string_view kWords[] = {"plan", "generate", "train"};
  EXPECT_EQ(nearest_word("chat", kWords), std::nullopt);
  EXPECT_EQ(nearest_word("finetune", kWords), std::nullopt);
  EXPECT_EQ(nearest_word("gen", kWords), "generate");
}

TEST(Findings, ListEachProblemOnce) {
  EXPECT_EQ(test::refusal_of("--sedd 1 --sedd 2"), "unknown flag --sedd; did you mean --seed?");
  const Flags flags = flags_of("--sedd 1 --lr x");
  Findings findings(flags);
  const std::string first = test::usage_error_of([&] { findings.finish({}); });
  EXPECT_EQ(test::usage_error_of([&] { findings.stop("the base: " + first); }), first);
}

}  // namespace
}  // namespace bevatron
