// Data that another program changes under a run.

#include <fmt/format.h>

#include <csignal>

#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

class ChangedFiles : public ::testing::Test, protected Workspace {
 protected:
  /// Makes `change` while a run on a copy of the data is paused, and then asks it to save and stop.
  Outcome change_under_a_run(const std::string& change, std::string_view flags = "") const {
    succeed("rm -rf run; cp data_text_document.bin set.bin; cp data_text_document.idx set.idx");
    if (is_large) enlarge();
    Process job("exec " + command("run", fmt::format("--data-path set --train-iters 100000 --save "
                                                     "run --save-interval 100000 {}",
                                                     flags)),
                path());
    EXPECT_TRUE(job.wait_for_output("lm loss"));
    ::kill(-job.id(), SIGSTOP);
    succeed(change);
    ::kill(-job.id(), SIGCONT);
    if (!change.starts_with("truncate")) ::kill(job.id(), SIGTERM);
    return job.finish(60);
  }

  /// One sequence of 2^27 + 1 tokens, in a file that is too large to be hashed whole.
  void enlarge() const {
    constexpr int32_t kTokens = (1 << 27) + 1;
    std::string index("MMIDIDX\0\0", 9);
    const auto add = [&](auto... numbers) {
      (index.append(reinterpret_cast<const char*>(&numbers), sizeof numbers), ...);
    };
    add(int64_t{1}, uint8_t{8}, int64_t{1}, int64_t{2}, kTokens, int64_t{0}, int64_t{0},
        int64_t{1});
    write("set.idx", index);
    std::filesystem::resize_file(path() / "set.bin", 2 * int64_t{kTokens});
  }

  bool is_large = false;

  bool has_saved() const { return exists(path() / "run/latest_checkpointed_iteration.txt"); }
};

TEST_F(ChangedFiles, OneThatIsCutShortIsNamed) {
  for (const std::string file : {"set.bin", "set.idx"}) {
    for (const std::string_view ranks : {"", "--nproc 2"}) {
      const Outcome outcome = change_under_a_run("truncate --size 0 " + file, ranks);
      EXPECT_EQ(outcome.status, 1);
      EXPECT_TRUE(mentions(outcome.err, {file, "cut short"}));
    }
  }
}

TEST_F(ChangedFiles, OneThatIsRewrittenInPlaceIsNamedAndNothingFromItIsSaved) {
  for (const std::string_view ranks : {"", "--nproc 2"}) {
    const Outcome outcome = change_under_a_run("printf z | dd of=set.bin conv=notrunc", ranks);
    EXPECT_EQ(outcome.status, 1);
    EXPECT_TRUE(mentions(outcome.err, {"set.bin", "rewritten"}));
    EXPECT_FALSE(has_saved());
  }
}

TEST_F(ChangedFiles, ARewriteIsNotHiddenByAnotherNameOrTheOldTime) {
  for (const std::string hiding : {"mv set.bin old.bin", "rm set.bin", "touch -r time set.bin"}) {
    const Outcome outcome = change_under_a_run(
        "touch -r set.bin time; printf z | dd of=set.bin conv=notrunc; " + hiding);
    EXPECT_TRUE(mentions(outcome.err, {"set.bin", "rewritten"})) << hiding;
    EXPECT_FALSE(has_saved());
  }
}

TEST_F(ChangedFiles, NothingIsSavedFromALargeOneThatWasWrittenToBetweenItsSamples) {
  is_large = true;
  constexpr std::string_view kFlags = "--split 1 --eval-iters 0";
  for (const std::string hiding : {"true", "touch -r time set.bin"}) {
    const Outcome outcome = change_under_a_run(
        "touch -r set.bin time; printf z | dd of=set.bin seek=1100000 bs=1 conv=notrunc; " + hiding,
        kFlags);
    EXPECT_TRUE(mentions(outcome.err, {"set.bin", "too large to compare"})) << hiding;
    EXPECT_FALSE(has_saved());
  }
  EXPECT_EQ(change_under_a_run("mv set.bin moved.bin", kFlags).status, 0);
}

TEST_F(ChangedFiles, TheTokenizerIsSavedAsItWasAtTheStart) {
  const std::string tokens =
      R"({"model": {"type": "BPE", "vocab": {"a": 0, "e": 256}, "merges": []}})";
  for (const std::string change : {"mv words gone", "echo >words/tokenizer.json"}) {
    succeed("rm -rf words gone; mkdir words");
    write("words/tokenizer.json", tokens);
    write("words/tokenizer_config.json", R"({"eos_token": "e"})");
    const Outcome outcome =
        change_under_a_run(change, "--tokenizer-type HuggingFaceTokenizer --tokenizer-model words");
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_EQ(succeed("cat run/iter_*/tokenizer/tokenizer.json").out, tokens);
  }
}

TEST_F(ChangedFiles, TouchingOneLosesNoWork) {
  const Outcome outcome = change_under_a_run("touch -d tomorrow set.idx", "--nproc 2 --async-save");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(mentions(outcome.err, {"set.idx", "only touched"}));
  EXPECT_TRUE(has_saved());
}

TEST_F(ChangedFiles, ReplacingOrDeletingOneDoesNoHarm) {
  EXPECT_EQ(change_under_a_run("echo >new && mv new set.bin && rm set.idx").status, 0);
  EXPECT_TRUE(has_saved());
}

}  // namespace
}  // namespace bevatron::test
