#include <fmt/core.h>
#include <unistd.h>

#include <random>

#include "comm/child_processes.h"
#include "comm/control/membership.h"
#include "comm/placement.h"
#include "comm/placement/job_secret.h"
#include "comm/placement/variables.h"

namespace bevatron {

int run_local_ranks(int count, std::span<const std::string> arguments) {
  Program program{own_executable(), {arguments.begin(), arguments.end()}, process_environment()};
  program.environment[std::string(kNprocJobVariable)] =
      fmt::format("nproc {} {:08x}", ::getpid(), std::random_device()());
  program.environment[kSecretVariable] = random_token();
  ChildProcesses ranks;
  for (int rank = 0; rank < count; ++rank) {
    program.environment[std::string(kNprocRankVariable)] = std::to_string(rank);
    ranks.start(rank, program);
  }
  return wait_for_ranks(ranks, print_error);
}

}  // namespace bevatron
