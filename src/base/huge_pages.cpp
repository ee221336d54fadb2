#include "base/huge_pages.h"

#include <sys/mman.h>

#include "base/numbers.h"

namespace bevatron {

std::shared_ptr<std::byte> map_huge_pages(int64_t bytes) {
  const int64_t alignment = bytes < kHugePageBytes ? 1 : kHugePageBytes;
  const int64_t mapped = bytes + alignment;
  void* start = ::mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  if (bytes >= kHugePageBytes) ::madvise(start, mapped, MADV_HUGEPAGE);
  const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(start));
  std::byte* aligned = static_cast<std::byte*>(start) + (round_up(address, alignment) - address);
  return {aligned, [start, mapped](std::byte*) { ::munmap(start, mapped); }};
}

}  // namespace bevatron
