#include <gtest/gtest.h>

#include "e2e/workspace.h"

namespace bevatron::test {
namespace {

/// So that these also hold on a machine that has one.
constexpr std::string_view kHideGpus = "export CUDA_VISIBLE_DEVICES=; ";

TEST(Device, AutoSaysWhyItTakesTheCpu) {
  const Workspace workspace;
  const Outcome outcome =
      workspace.run(std::string(kHideGpus) + Workspace::command("auto", "--device auto"));
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_TRUE(mentions(outcome.out, {"--device auto picks cpu, since ", "device: cpu"}));
}

TEST(Device, CudaWithoutAGpuIsAnError) {
  const Workspace workspace;
  for (const std::string& command :
       {Workspace::command("cuda", "--device cuda"), std::string("bevatron selftest --device cuda"),
        Workspace::command("ranks", "--device cuda --nproc 2")}) {
    const Outcome outcome = workspace.run(std::string(kHideGpus) + command);
    EXPECT_EQ(outcome.status, 2) << command;
    EXPECT_TRUE(mentions(outcome.err, {"--device cuda: ", "use --device cpu"}));
  }
}

TEST(Device, TheProgramNeedsNoNvidiaLibraryToStart) {
  const Outcome outcome = run("ldd \"$(command -v bevatron)\"");
  ASSERT_TRUE(mentions(outcome.out, {"libc.so"}));
  for (const std::string_view library : {"libcuda", "libcublas", "libcudnn", "libnccl"}) {
    EXPECT_FALSE(mentions(outcome.out, {library}));
  }
}

}  // namespace
}  // namespace bevatron::test
