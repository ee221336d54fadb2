#include "backend/huge_pages.h"

#include <sys/mman.h>

#include <cerrno>

#include "backend/arena.h"
#include "base/numbers.h"

namespace bevatron {

std::shared_ptr<std::byte> map_huge_pages(int64_t bytes) {
  constexpr int64_t kHugePageBytes = int64_t{2} << 20;
  const int64_t mapped = bytes + kHugePageBytes;
  void* start = ::mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) {
    fail<OutOfMemory>(
        "out of memory: the system refused another {} ({}). Lower --micro-batch-size or "
        "--seq-length, or use --recompute-granularity full or more ranks",
        format_bytes(static_cast<double>(bytes)), system_message(errno));
  }
#ifdef MADV_HUGEPAGE
  ::madvise(start, mapped, MADV_HUGEPAGE);
#endif
  const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(start));
  std::byte* aligned = static_cast<std::byte*>(start) + round_up(address, kHugePageBytes) - address;
  return {aligned, [start, mapped](std::byte*) { ::munmap(start, mapped); }};
}

}  // namespace bevatron
