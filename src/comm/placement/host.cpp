#include "comm/placement/host.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <fstream>

namespace bevatron {
namespace {

/// The quota set on one cgroup folder. Having none reads as "max" in version 2 and -1 in version 1.
std::optional<double> quota_of(const Path& folder) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::optional(quota / period) : std::nullopt;
}

}  // namespace

std::string host_identity() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  ::gethostname(name.data(), name.size() - 1);
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return std::string(name.data()) + ' ' + boot;
}

CoreSet allowed_cores() {
  std::array<cpu_set_t, 8> mask{};  // One cpu_set_t stops at 1024 cores.
  if (::sched_getaffinity(0, sizeof(mask), mask.data()) != 0) return {};
  CoreSet cores{.count = CPU_COUNT_S(sizeof(mask), mask.data())};
  for (int core = 0; core < std::ssize(mask) * CPU_SETSIZE; ++core) {
    if (CPU_ISSET_S(core, sizeof(mask), mask.data())) cores.identity += std::to_string(core) + ',';
  }
  return cores;
}

std::optional<double> cpu_quota(const Path& root) {
  std::optional<double> tightest;
  std::ifstream memberships(root / "proc/self/cgroup");
  // A line is "ID:CONTROLLERS:PATH", and version 2 lists no controllers.
  for (std::string id, controllers, group; std::getline(memberships, id, ':') &&
                                           std::getline(memberships, controllers, ':') &&
                                           std::getline(memberships, group);) {
    if (!controllers.empty() && (',' + controllers + ',').find(",cpu,") == std::string::npos) {
      continue;
    }
    const Path mount = root / "sys/fs/cgroup" / controllers;
    for (Path folder = Path(group).relative_path();; folder = folder.parent_path()) {
      if (const auto quota = quota_of(mount / folder)) {
        tightest = std::min(*quota, tightest.value_or(*quota));
      }
      if (folder.empty()) break;
    }
  }
  return tightest;
}

}  // namespace bevatron
