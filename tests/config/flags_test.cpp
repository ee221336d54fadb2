#include <algorithm>

#include "config/command_lines.h"
#include "config/deepspeed_keys.h"
#include "config/flags/flag_table.h"
#include "config/flags/help.h"
#include "config/flags/introductions.h"
#include "config/runtime_config.h"

namespace bevatron {
namespace {

using test::flags_of;
using test::mentions;

std::string problems_of(std::string_view line, Command command = Command::train) {
  return join_words(flags_of(line, command).problems(), "\n");
}

TEST(Numbers, AreSpelledAsInPython) {
  EXPECT_EQ(parse_integer("146_484_375"), 146484375);
  EXPECT_EQ(parse_integer("+7"), 7);
  EXPECT_EQ(parse_integer(" -07\r"), -7);
  EXPECT_EQ(parse_real("1_0.5e-1"), 1.05);
  EXPECT_EQ(parse_real(".5"), 0.5);
  EXPECT_EQ(parse_real("2.E+1"), 20);
  EXPECT_EQ(parse_real("1e-999"), 0);
  for (const char* word : {"", "1e6", "1.0", "_1", "1_", "1__0", "0x10", "1,000", "+-1", "1 2",
                           "99999999999999999999"}) {
    EXPECT_EQ(parse_integer(word), std::nullopt) << word;
  }
  for (const char* word : {"", ".", "1e", "1_.0", "0x1p3", "0,5", "1f"}) {
    EXPECT_EQ(parse_real(word), std::nullopt) << word;
  }
}

TEST(Flags, ReadEveryFormOfAFlag) {
  const Flags flags = flags_of(
      "--lr=3e-4 --layernorm-epsilon 1e-6 --world_size 4 --normalization rmsnorm --local_rank=-1 "
      "--data-path 0.5 a 0.5 b --swiglu --seed x --seed 1_0");
  EXPECT_EQ(join_words(flags.problems()), "");
  EXPECT_EQ(flags.real("--lr"), 3e-4);
  EXPECT_EQ(flags.real("--norm-epsilon"), 1e-6);
  EXPECT_EQ(flags.integer("--world-size"), 4);
  EXPECT_EQ(flags.text("--normalization"), "RMSNorm");
  EXPECT_EQ(flags.list("--data-path"), (std::vector<std::string>{"0.5", "a", "0.5", "b"}));
  EXPECT_TRUE(flags.has("--swiglu"));
  EXPECT_EQ(flags.integer("--seed"), 10);
  EXPECT_FALSE(flags.has("--clip-grad"));
  EXPECT_EQ(flags.real("--clip-grad"), 1);
  EXPECT_EQ(flags.integer("--train-iters"), std::nullopt);
}

TEST(Flags, TakeAPromptThatLooksLikeAFlagOrIsEmpty) {
  EXPECT_EQ(Flags(Command::generate, {"--prompt", "-- and then"}).text("--prompt"), "-- and then");
  EXPECT_EQ(Flags(Command::generate, {"--prompt=--a=b c"}).text("--prompt"), "--a=b c");
  EXPECT_TRUE(Flags(Command::generate, {"--prompt", ""}).has("--prompt"));
}

TEST(Flags, SuggestTheNearestName) {
  EXPECT_EQ(problems_of("--hiden-size 8"),
            "unknown flag --hiden-size; did you mean --hidden-size?");
  EXPECT_TRUE(mentions(problems_of("--num-layer 8"), {"--num-layers?"}));
  EXPECT_TRUE(mentions(problems_of("--global-batch 8"), {"--global-batch-size?"}));
  EXPECT_TRUE(mentions(problems_of("--untie"), {"--untie-embeddings-and-output-weights?"}));
  EXPECT_TRUE(mentions(problems_of("--sedd 1"), {"--seed?"}));
  EXPECT_TRUE(mentions(problems_of("-lr 1"), {"did you mean --lr?"}));
}

TEST(Flags, NameTheFlagAndTheBadValue) {
  const std::pair<const char*, const char*> cases[] = {
      {"--lr nan", "--lr nan: the value must be a finite number"},
      {"--lr 1e999", "--lr 1e999: the value must be a finite number"},
      {"--lr -1", "--lr -1: the value must be at least 0"},
      {"--hidden-dropout 1", "must be below 1"},
      {"--adam-eps 0", "must be above 0"},
      {"--train-iters 1e6", "write it as 1000000"},
      {"--num-layers 99999999999999999999", "must be at most 10000"},
      {"--lr-decay-style cos", "choose one of constant, linear, cosine"},
      {"--lr --swiglu", "--lr lacks a value"},
      {"--rampup-batch-size 1 2", "START INCREMENT SAMPLES"},
      {"--save=", "--save '': the value must not be empty"},
      {"--swiglu=1", "takes no value"},
      {"--swiglu true", "unexpected word 'true' after --swiglu"},
      {"--prompt hi", "a flag of `bevatron generate`"},
  };
  for (const auto& [line, expected] : cases) EXPECT_TRUE(mentions(problems_of(line), {expected}));
}

TEST(Flags, RefuseWhatWouldChangeTheMathsUnlessItIsNeutral) {
  EXPECT_EQ(problems_of("--optimizer adam --cpu-offloading-num-layers=0 --num-experts 1"), "");
  EXPECT_TRUE(mentions(problems_of("--remote-device nvme --cpu-offloading-num-layers 8 --use-mup"),
                       {"--remote-device nvme is refused", "only none",
                        "--cpu-offloading-num-layers 8 is refused", "--use-mup is refused"}));
  EXPECT_TRUE(mentions(problems_of("--fp8-hybrid", Command::generate), {"refused"}));
}

TEST(Flags, WithNoEffectAreListedOnceByReason) {
  test::RecordedLog recorded;
  test::small_run("--use-flash-attn --ckpt-format torch --use-flash-attn --no-rope-fusion", 1,
                  recorded.log());
  EXPECT_EQ(std::ranges::count(recorded.info, '\n'), 2) << recorded.info;
  EXPECT_TRUE(mentions(recorded.info, {"no effect: --use-flash-attn, --no-rope-fusion (bevatron",
                                       "--ckpt-format (", "`bevatron convert`"}));
}

TEST(Flags, OfATrainingRunAreAcceptedByOtherCommandsButNotRead) {
  const Flags flags = flags_of("--lr 1 --tensor-model-parallel-size 2", Command::selftest);
  EXPECT_FALSE(flags.has("--lr"));
  test::RecordedLog recorded;
  checked_runtime_config(flags, recorded.log());
  EXPECT_TRUE(mentions(recorded.info, {"--lr, --tensor-model-parallel-size", "selftest"}));
}

TEST(FlagTable, EachNameLeadsToItsOwnEntry) {
  for (const FlagSpec& spec : flag_table()) {
    std::vector<std::string_view> names = split_words(spec.aliases);
    names.push_back(spec.name);
    for (const CommandSpec& command : kCommands) {
      if (!spec.commands.contains(command.command)) continue;
      for (const std::string_view name : names) {
        ASSERT_EQ(find_flag(name, command.command), &spec) << name << " in " << command.name;
      }
    }
  }
}

TEST(FlagTable, EachDefaultIsValid) {
  for (const FlagSpec& spec : flag_table()) {
    if (!spec.preset.empty()) EXPECT_EQ(parse_value(spec.type, spec.preset).fault, "") << spec.name;
  }
}

TEST(Help, ListsACommandsOwnFlagsWithinTheLineWidth) {
  EXPECT_TRUE(mentions(complete_help(Command::train),
                       {"Learning rate:", "--min-lr X", "Default: 0.999.", "--layernorm-epsilon"}));
  EXPECT_EQ(complete_help(Command::generate).find("--min-lr"), std::string::npos);
  for (const CommandSpec& command : kCommands) {
    const std::string help = command_help(command.command) + complete_help(command.command);
    for (const std::string_view line : split_words(help, "\n"))
      EXPECT_LE(line.size(), 100U) << line;
  }
}

TEST(Help, EveryCommandHasExamples) {
  for (const CommandSpec& command : kCommands) {
    EXPECT_TRUE(mentions(command_help(command.command),
                         {"Examples:\n  ", "bevatron " + std::string(command.name) + " "}));
  }
  EXPECT_TRUE(mentions(complete_help(Command::finetune), {"bevatron train --help-all"}));
}

TEST(Help, OpensWithExamplesThatParseAndFlagsThatTheCommandUses) {
  for (const Introduction& introduction : introductions()) {
    const auto* about = std::ranges::find(kCommands, introduction.command, &CommandSpec::name);
    ASSERT_NE(about, kCommands.end()) << introduction.command;
    const auto is_used = [&](std::string_view name) {
      const FlagSpec* spec = find_flag(name, about->command);
      return spec != nullptr && spec->commands.contains(about->command);
    };
    // `finetune` hands flags on to `train`, and `run` to the script's trainer.
    const bool hands_on = about->command == Command::finetune || about->command == Command::run;
    for (const std::string_view words : {introduction.flags, introduction.examples}) {
      for (const std::string_view word : split_words(words, " \n'")) {
        if (!word.starts_with("--")) continue;
        EXPECT_TRUE(is_used(word) || (hands_on && find_flag(word, Command::train) != nullptr))
            << about->name << " " << word;
      }
    }
    EXPECT_LE(std::ranges::count(command_help(about->command), '\n'), 64) << about->name;
  }
}

TEST(Docs, TheFlagReferenceIsCurrent) {
  EXPECT_TRUE(test::contents_of(test::source_path("docs/reference/flags.md")) == flag_reference())
      << "it is stale; run: build/bevatron help --markdown > docs/reference/flags.md";
}

TEST(Docs, NameEveryHonouredDeepSpeedKey) {
  const std::string page = test::contents_of(test::source_path("docs/reference/deepspeed.md"));
  for (const FlagSpec& key : honoured_deepspeed_keys()) {
    const std::string_view leaf = split_words(key.name, ".").back();
    EXPECT_NE(page.find(leaf), std::string::npos) << key.name;
  }
}

TEST(RuntimeConfig, ReadsLaunchFlagsAndLeavesBadOnesToTheLaterCheck) {
  const LaunchFlags launch =
      runtime_config(flags_of("--rank 2 --world_size 4 --dist_url tcp://host:1 --local_rank -1 "
                              "--nproc many --distributed-timeout-minutes 0.5"))
          .launch();
  EXPECT_EQ(launch.rank, 2);
  EXPECT_EQ(launch.world_size, 4);
  EXPECT_EQ(launch.dist_url, "tcp://host:1");
  EXPECT_EQ(launch.local_rank, std::nullopt);
  EXPECT_EQ(launch.nproc, std::nullopt);
  EXPECT_EQ(launch.timeout_seconds, 30);
  EXPECT_TRUE(
      mentions(test::refusal_of("--nproc many --device tpu"), {"--nproc many", "--device tpu"}));
}

TEST(AgreedSettings, IgnoreSpellingsPathsAndPerRankFlags) {
  const auto settings = [](std::string_view line) { return agreed_settings(flags_of(line)); };
  EXPECT_EQ(settings("--lr 0.001 --rank 0 --save a --data-path 1 x --threads 2"),
            settings("--save b --lr 1e-3 --rank 1 --adam-eps 1e-08 --data-path 1 y"));
  EXPECT_NE(settings("--lr 0.001"), settings("--lr 0.002"));
  EXPECT_NE(settings("--swiglu"), settings(""));
  EXPECT_NE(settings("--save a"), settings(""));
  EXPECT_NE(settings("--data-path 1 x 2 y"), settings("--data-path 2 x 1 y"));
}

}  // namespace
}  // namespace bevatron
