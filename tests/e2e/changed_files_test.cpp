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
