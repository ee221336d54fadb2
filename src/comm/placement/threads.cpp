#include <algorithm>
#include <cmath>

#include "comm/placement.h"
#include "comm/placement/host.h"
#include "comm/placement/variables.h"

namespace bevatron {

int threads_per_rank(const Placement& placement, const Environment& environment) {
  constexpr int kMostThreads = 8192;
  if (const std::optional<std::string> list = text_variable(environment, "OMP_NUM_THREADS")) {
    // Further entries are for nested parallel regions.
    const Given threads = parse_given(list->substr(0, list->find(',')), "OMP_NUM_THREADS=" + *list);
    check_range(threads, 1, kMostThreads);
    return threads.value;
  }
  int threads = allowed_cores().count / placement.ranks_sharing_cores;
  if (const std::optional<double> quota = cpu_quota()) {
    threads = std::min<double>(threads, std::floor(*quota / placement.local_size));
  }
  return std::max(threads, 1);
}

}  // namespace bevatron
