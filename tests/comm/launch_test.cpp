#include "comm/placement.h"

#include <gtest/gtest.h>

#include "base/error.h"
#include "comm/placement/host.h"
#include "comm/placement/launchers.h"
#include "support/files.h"
#include "support/messages.h"

namespace bevatron {
namespace {

using test::mentions;

Environment with(Environment base, const Environment& changes) {
  for (const auto& [name, value] : changes) base[name] = value;
  return base;
}

/// The parts of a placement that differ between launchers, on one line.
std::string summary(const LaunchFlags& flags, const Environment& environment) {
  const Placement found = find_placement(flags, environment);
  return fmt::format("{} {}/{} local {} at {}:{}x{}", found.launcher, found.rank, found.world_size,
                     found.local_rank, found.master.host, found.master.port,
                     found.master.port_count);
}

std::string refusal(const LaunchFlags& flags, const Environment& environment) {
  try {
    return "accepted: " + summary(flags, environment);
  } catch (const UsageError& error) {
    return error.what();
  }
}

Environment plain() {
  return {{"RANK", "2"}, {"WORLD_SIZE", "4"}, {"MASTER_ADDR", "head"}, {"MASTER_PORT", "6000"}};
}

Environment mpirun() {
  return {{"OMPI_COMM_WORLD_RANK", "3"},
          {"OMPI_COMM_WORLD_SIZE", "4"},
          {"OMPI_COMM_WORLD_LOCAL_RANK", "3"},
          {"OMPI_COMM_WORLD_LOCAL_SIZE", "4"},
          {"PMIX_NAMESPACE", "1234"}};
}

Environment sbatch() {
  return {{"SLURM_JOB_ID", "77"},
          {"SLURM_PROCID", "0"},
          {"SLURM_LOCALID", "0"},
          {"SLURM_NTASKS", "16"},
          {"SLURM_JOB_NODELIST", "gpu[07-10]"}};
}

Environment srun() {
  return with(sbatch(), {{"SLURM_STEP_ID", "1"},
                         {"SLURM_STEP_NUM_TASKS", "8"},
                         {"SLURM_STEP_NODELIST", "gpu[09-10]"},
                         {"SLURM_PROCID", "5"},
                         {"SLURM_LOCALID", "1"}});
}

TEST(Placement, IsOneRankWithoutALauncher) {
  EXPECT_EQ(summary({}, {}), "none 0/1 local 0 at :0x1");
  EXPECT_EQ(summary({.rank = -1, .local_rank = -1}, {{"RANK", ""}}), "none 0/1 local 0 at :0x1");
}

TEST(Placement, ComesFromVariablesOrFlags) {
  EXPECT_EQ(summary({}, plain()), "RANK 2/4 local 0 at head:6000x1");
  EXPECT_EQ(summary({.dist_url = "env://"}, with(plain(), {{"MASTER_PORT", ""}})),
            "RANK 2/4 local 0 at head:29500x1");
  EXPECT_EQ(summary({.rank = 1, .world_size = 2, .local_rank = 1, .dist_url = "tcp://[::1]:7"}, {}),
            "--rank 1/2 local 1 at ::1:7x1");
  EXPECT_EQ(summary({.rank = 2, .dist_url = "tcp://other:7"}, plain()),
            "RANK 2/4 local 0 at other:7x1");
}

TEST(Placement, UnderMpirun) {
  EXPECT_EQ(summary({}, mpirun()), "mpirun 3/4 local 3 at :0x1");
  EXPECT_EQ(summary({.rank = 3, .world_size = 4, .dist_url = "tcp://head:34566"}, mpirun()),
            "mpirun 3/4 local 3 at 127.0.0.1:34566x1");
  const Environment two_hosts =
      with(mpirun(), {{"OMPI_COMM_WORLD_LOCAL_RANK", "1"}, {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"}});
  EXPECT_EQ(summary({.dist_url = "tcp://head:7"}, two_hosts), "mpirun 3/4 local 1 at head:7x1");
  EXPECT_TRUE(mentions(refusal({}, two_hosts), {"mpirun -x MASTER_ADDR"}));
  EXPECT_EQ(summary({}, with(srun(), mpirun())), "mpirun 3/4 local 3 at :0x1");
}

TEST(Placement, UnderSlurm) {
  EXPECT_EQ(summary({}, with(srun(), {{"MASTER_PORT", "7"}})), "srun 5/8 local 1 at gpu09:7x1");
  EXPECT_EQ(summary({}, with(srun(), {{"SLURM_STEP_NODELIST", "gpu09"}})),
            "srun 5/8 local 1 at :0x1");
  const auto port = [](const Environment& changes) {
    return find_placement({}, with(srun(), changes)).master.port;
  };
  EXPECT_EQ(port({}), port({{"SLURM_PROCID", "0"}}));
  EXPECT_NE(port({}), port({{"SLURM_STEP_ID", "2"}}));

  EXPECT_EQ(find_placement({}, sbatch()).world_size, 1);
  EXPECT_EQ(find_placement({}, with(sbatch(), {{"SLURM_STEP_ID", "4294967290"}})).world_size, 1);
  EXPECT_TRUE(find_placement({.nproc = 2}, sbatch()).starts_ranks);
  const Environment nested = with(plain(), {{"WORLD_SIZE", "64"}, {"LOCAL_RANK", "2"}});
  EXPECT_EQ(summary({}, with(srun(), nested)), "RANK 2/64 local 2 at head:6000x1");
}

TEST(Placement, ReadsSlurmNodeLists) {
  EXPECT_EQ(first_slurm_host("a,b"), "a");
  EXPECT_EQ(first_slurm_host("gpu[007,010-012],login"), "gpu007");
  EXPECT_EQ(first_slurm_host("rack[2-3]-n[08-09].lan"), "rack2-n08.lan");
  EXPECT_THROW(first_slurm_host("gpu[1-"), UsageError);
}

TEST(Placement, LeavesTorchrunsPortAlone) {
  const Environment torchrun = with(
      plain(), {{"TORCHELASTIC_RUN_ID", "none"}, {"LOCAL_RANK", "0"}, {"LOCAL_WORLD_SIZE", "2"}});
  EXPECT_EQ(summary({}, with(srun(), torchrun)), "torchrun 2/4 local 0 at head:6001x8");
  EXPECT_EQ(summary({}, with(torchrun, {{"MASTER_PORT", "65535"}})),
            "torchrun 2/4 local 0 at head:65527x8");
  EXPECT_EQ(summary({.dist_url = "tcp://head:7"}, torchrun), "torchrun 2/4 local 0 at head:7x1");
  EXPECT_EQ(summary({}, with(torchrun, {{"LOCAL_WORLD_SIZE", "4"}})),
            "torchrun 2/4 local 0 at :0x1");
}

TEST(Placement, KnowsWhetherItsIdIsTheJobsAlone) {
  const Environment torchrun = with(plain(), {{"TORCHELASTIC_RUN_ID", "none"}});
  for (const Environment& environment :
       {mpirun(), srun(), with(plain(), {{"BEVATRON_JOB_ID", "x"}}),
        with(torchrun, {{"TORCHELASTIC_RUN_ID", "x"}}),
        with(torchrun, {{"LOCAL_WORLD_SIZE", "4"}})}) {
    EXPECT_TRUE(find_placement({}, environment).has_unique_id);
  }
  EXPECT_FALSE(find_placement({}, plain()).has_unique_id);
  EXPECT_FALSE(find_placement({}, torchrun).has_unique_id);
}

TEST(Placement, KnowsWhetherItSpansHosts) {
  for (const Environment& environment :
       {srun(), with(plain(), {{"LOCAL_WORLD_SIZE", "2"}}), with(plain(), {{"CROSS_SIZE", "2"}}),
        with(plain(), {{"SLURM_JOB_NUM_NODES", "2"}})}) {
    EXPECT_TRUE(find_placement({}, environment).spans_hosts);
  }
  for (const Environment& environment :
       {plain(), mpirun(), with(srun(), {{"SLURM_STEP_NODELIST", "gpu09"}})}) {
    EXPECT_FALSE(find_placement({}, environment).spans_hosts);
  }
}

TEST(Placement, UnderNproc) {
  const Placement parent = find_placement({.nproc = 3, .world_size = 3}, {});
  EXPECT_TRUE(parent.starts_ranks);
  EXPECT_EQ(parent.world_size, 3);
  EXPECT_FALSE(find_placement({.nproc = 1}, {}).starts_ranks);
}

TEST(Placement, RefusesContradictionsAndNonsense) {
  const auto changed = [](const Environment& changes) {
    return refusal({}, with(plain(), changes));
  };
  EXPECT_TRUE(mentions(changed({{"RANK", "two"}}), {"RANK=two", "whole number"}));
  EXPECT_TRUE(mentions(changed({{"RANK", "4"}}), {"RANK=4", "WORLD_SIZE=4", "0 to 3"}));
  EXPECT_TRUE(mentions(changed({{"RANK", ""}}), {"WORLD_SIZE=4", "--rank", "--nproc 4"}));
  EXPECT_TRUE(mentions(changed({{"WORLD_SIZE", ""}}), {"RANK=2", "--world_size"}));
  EXPECT_TRUE(mentions(changed({{"WORLD_SIZE", "0"}}), {"WORLD_SIZE=0", "from 1"}));
  EXPECT_TRUE(mentions(changed({{"MASTER_ADDR", ""}}), {"MASTER_ADDR", "--dist_url"}));
  EXPECT_TRUE(mentions(changed({{"MASTER_PORT", "70000"}}), {"MASTER_PORT=70000", "65535"}));
  EXPECT_TRUE(
      mentions(changed({{"LOCAL_RANK", "2"}, {"LOCAL_WORLD_SIZE", "2"}}), {"LOCAL_RANK=2"}));
  EXPECT_TRUE(mentions(refusal({.rank = 1}, plain()), {"--rank 1", "RANK=2"}));
  EXPECT_TRUE(mentions(refusal({}, with(mpirun(), plain())), {"RANK=2", "OMPI_COMM_WORLD_RANK=3"}));
  EXPECT_TRUE(mentions(refusal({.world_size = 2}, srun()), {"--world_size 2", "NUM_TASKS=8"}));
  EXPECT_TRUE(mentions(refusal({.nproc = 4}, mpirun()), {"--nproc 4", "OMPI_COMM_WORLD_SIZE=4"}));
  EXPECT_TRUE(mentions(refusal({.nproc = 0}, {}), {"--nproc 0"}));
  EXPECT_TRUE(mentions(refusal({.timeout_seconds = 0}, {}), {"--distributed-timeout-minutes 0"}));
  for (const char* url : {"head:7", "file:///x", "tcp://head", "tcp://:34566", "tcp://head:x"}) {
    EXPECT_TRUE(mentions(refusal({.dist_url = url}, plain()), {"--dist_url", url}));
  }
}

TEST(Threads, AreAShareOfTheCoresUnlessGiven) {
  const int cores = allowed_cores().count;
  const int alone = threads_per_rank({}, {});
  EXPECT_EQ(alone, std::clamp<int>(cpu_quota().value_or(cores), 1, cores));
  EXPECT_EQ(threads_per_rank({.local_size = 2, .ranks_sharing_cores = 2}, {}),
            std::max(alone / 2, 1));
  EXPECT_EQ(threads_per_rank({.local_size = 4096, .ranks_sharing_cores = 4096}, {}), 1);
  EXPECT_EQ(threads_per_rank({}, {{"OMP_NUM_THREADS", "6,2"}}), 6);
  EXPECT_THROW(threads_per_rank({}, {{"OMP_NUM_THREADS", "0"}}), UsageError);
}

TEST(Threads, TheTightestQuotaCounts) {
  const test::TempFolder root;
  const auto write = [&](const Path& name, std::string_view contents) {
    create_folder(root / name.parent_path());
    root.write(name, contents);
  };
  write("proc/self/cgroup", "0::/job/step\n");
  write("sys/fs/cgroup/job/step/cpu.max", "max 100000\n");
  EXPECT_EQ(cpu_quota(root.path()), std::nullopt);
  write("sys/fs/cgroup/cpu.max", "800000 100000\n");
  write("sys/fs/cgroup/job/cpu.max", "250000 100000\n");
  EXPECT_EQ(cpu_quota(root.path()), 2.5);

  write("proc/self/cgroup", "5:cpuset:/job\n4:cpu,cpuacct:/unseen/from/here\n");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "300000\n");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(cpu_quota(root.path()), 3);
}

}  // namespace
}  // namespace bevatron
