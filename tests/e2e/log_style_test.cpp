// Which steps a run shows, and in what form.

#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

constexpr std::string_view kLoggedRun =
    "bevatron train --mock-data --tokenizer-type ByteTokenizer --num-layers 1 --hidden-size 16 "
    "--num-attention-heads 2 --seq-length 8 --micro-batch-size 1 --train-iters 7 --lr 1e-3 "
    "--eval-iters 0 --log-interval 4 ";

TEST(LogStyle, APipeGetsMegatronsLinesWithTheFirstAndLastStep) {
  const TempFolder folder;
  const auto shown = [&](std::string_view flags) {
    return run(fmt::format("{} {} | sed -n 's|.*] iteration *\\([0-9]*\\)/.*|\\1|p'", kLoggedRun,
                           flags),
               folder.path())
        .out;
  };
  EXPECT_EQ(shown(""), "1\n4\n7\n");
  EXPECT_EQ(shown("--exit-interval 3 --save run --save-interval 9"), "1\n3\n");
  EXPECT_EQ(shown("--save run --save-interval 9"), "4\n7\n");
  EXPECT_EQ(shown("--lr 1e9 --clip-grad 0 --train-iters 99 --lr-warmup-iters 90"), "1\n2\n")
      << "it diverges in its third step";
}

TEST(LogStyle, ATerminalGetsShortLines) {
  const TempFolder folder;
  const auto on_terminal = [&](std::string_view flags) {
    return run(fmt::format("script -qec '{} {}' /dev/null </dev/null", kLoggedRun, flags),
               folder.path())
        .out;
  };
  EXPECT_TRUE(mentions(on_terminal("--exit-interval 3"), {"step 1/7 | loss", "step 3/7 | loss"}));
  EXPECT_TRUE(mentions(on_terminal("--log-style megatron"), {"lm loss: "}));
  EXPECT_TRUE(mentions(on_terminal(""), {"step 4/7 | loss"}));
  EXPECT_TRUE(mentions(on_terminal("--log-params-norm"), {"params norm: "}));
}

}  // namespace
}  // namespace bevatron::test
