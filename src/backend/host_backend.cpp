#include "backend/host_backend.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <limits>
#include <string>

#include "base/huge_pages.h"
#include "base/numbers.h"
#include "tensor/host.h"

namespace bevatron {
namespace {

// Pages are backed only once touched, so a large region costs nothing but address space.
constexpr int64_t kRegionBytes = int64_t{512} << 20;
constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();

// The number after the word `label` in a file of the kernel's, or its first word without a label.
int64_t kernel_number(const std::string& file, std::string_view label, int64_t unit) {
  std::ifstream stream(file);
  for (std::string word; !label.empty() && stream >> word && word != label;) {
  }
  int64_t number = 0;
  return stream >> number && number < kUnlimited / unit ? number * unit : kUnlimited;
}

// The tightest limit of this process's control group and those above it, as containers and Slurm
// set.
int64_t control_group_limit() {
  int64_t limit = kernel_number("/sys/fs/cgroup/memory/memory.limit_in_bytes", "", 1);
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    if (!line.starts_with("0::/")) continue;
    for (std::string group = line.substr(3);; group.erase(group.rfind('/'))) {
      limit = std::min(limit, kernel_number("/sys/fs/cgroup" + group + "/memory.max", "", 1));
      if (group.empty()) break;
    }
  }
  return limit;
}

}  // namespace

std::shared_ptr<std::byte> map_host_memory(int64_t bytes) {
  if (auto memory = map_huge_pages(round_up(bytes, kHugePageBytes))) return memory;
  fail<OutOfMemory>(
      "out of memory: the system refused another {} ({}). Lower --micro-batch-size or "
      "--seq-length, or use --recompute-granularity full or more ranks",
      format_bytes(static_cast<double>(bytes)), system_message(errno));
}

HostBackend::HostBackend() : arena_(map_host_memory, kRegionBytes) {}

int64_t HostBackend::memory_available() const {
  int64_t available = std::min({int64_t{::sysconf(_SC_PHYS_PAGES)} * ::sysconf(_SC_PAGESIZE),
                                kernel_number("/proc/meminfo", "MemAvailable:", 1024),
                                control_group_limit() - arena_.use().peak});
  if (rlimit limit{}; ::getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
    available = std::min(available, static_cast<int64_t>(limit.rlim_cur) - arena_.use().peak);
  }
  return available;
}

Tensor HostBackend::upload(const Tensor& host) {
  Tensor tensor = empty_like(host);
  copy_on_host(host, tensor);
  return tensor;
}

}  // namespace bevatron
