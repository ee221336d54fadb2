#include <fmt/format.h>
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

TEST(Device, ARunThatIsGivenGpusDoesNotTakeTheCpuUnasked) {
  const Workspace workspace;
  const std::string line = Workspace::command("given", "--device auto --train-iters 1");
  // No machine has this GPU.
  for (const std::string given :
       {"CUDA_VISIBLE_DEVICES=99", "HIP_VISIBLE_DEVICES=0", "SLURM_JOB_GPUS=0"}) {
    const std::string setting = fmt::format("{} {} ", kHideGpus, given);
    const Outcome outcome = workspace.run(setting + line);
    EXPECT_EQ(outcome.status, 2) << given;
    EXPECT_TRUE(mentions(outcome.err, {given, "--device cpu"}));
    workspace.succeed(setting + line + " --device cpu");
  }

  workspace.write("job.sh", "export CUDA_VISIBLE_DEVICES=99\npython pretrain_gpt.py" +
                                line.substr(line.find(" --")));
  workspace.succeed(std::string(kHideGpus) + "bevatron run job.sh");
  EXPECT_EQ(workspace.run("CUDA_VISIBLE_DEVICES=99 bevatron run job.sh").status, 2);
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
