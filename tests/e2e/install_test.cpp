// What `cmake --install` leaves, and the library's installed interface.

#include <fmt/core.h>

#include "bevatron/bevatron.h"
#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

TEST(Library, GeneratesWhatTheProgramDoes) {
  const Workspace work;
  work.train("run", "--save saved --save-interval 8");
  LanguageModel model(work / "saved", {"--threads", "1"});
  EXPECT_EQ(model.encode("ab"), (std::vector<int32_t>{97, 98}));
  EXPECT_EQ(model.decode({97, 98}), "ab");
  for (const std::string prompt : {"the ", "fox"}) {
    std::string pieces;
    const std::string text =
        model.generate(prompt, {.max_tokens = 9, .temperature = 0.5, .top_k = 20, .seed = 5},
                       [&](std::string_view piece) { pieces += piece; });
    EXPECT_EQ(pieces, text);
    EXPECT_EQ(prompt + text + "\n",
              work.run(fmt::format("bevatron generate --load saved --prompt '{}' --tokens 9 "
                                   "--temperature 0.5 --top-k 20 --seed 5",
                                   prompt))
                  .out);
  }
  EXPECT_TRUE(mentions(error_of([&] { model.decode({257}); }), {"257 is no token id"}));
  EXPECT_TRUE(mentions(error_of([&] { model.generate("", {.top_p = 0}); }), {"top_p"}));
  EXPECT_TRUE(mentions(error_of([&] { return LanguageModel(work / "no"); }), {"does not exist"}));
}

TEST(Install, AMovedInstallationRunsAndTheExampleLinksIt) {
  const Path build = executable_path().parent_path();
  if (contents_of(build / "CMakeCache.txt").find("-fsanitize") != std::string::npos) {
    GTEST_SKIP() << "the example would need this build's sanitizer";
  }
  const Workspace work;
  work.train("run", "--save saved --save-interval 8");
  const Outcome outcome = work.run(fmt::format(
      "cmake --install '{}' --prefix first >&2 && mv first 'moved here' && "
      "cmake -S '{}' -B example -G Ninja -DCMAKE_PREFIX_PATH=\"$PWD/moved here\" >&2 && "
      "cmake --build example >&2 && echo the | example/complete saved",
      build.string(), source_path("examples/library").string()));
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(outcome.out, work.run("'moved here/bin/bevatron' generate --load saved --prompt the "
                                  "--tokens 20 --temperature 0")
                             .out);
  EXPECT_EQ(work.run("cd 'moved here/include' && find . -type f").out, "./bevatron/bevatron.h\n");
}

}  // namespace
}  // namespace bevatron::test
