#include "backend/cuda/stand_ins/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <csignal>

#include "backend/cuda/stand_ins/refusal.h"
#include "backend/deferred/device.h"
#include "base/numbers.h"

namespace bevatron::stand_in {
namespace {

constexpr size_t kPoisonBytes = size_t{16} << 20;
constexpr size_t kAddressBytes = size_t{1} << 38;

size_t page_size() { return ::sysconf(_SC_PAGESIZE); }
size_t in_pages(size_t bytes) { return round_up(bytes, page_size()); }

/// Addresses that fault and take no memory, at `place` unless that is null.
std::byte* map_nothing(void* place, size_t bytes) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (place ? MAP_FIXED : 0);
  void* start = ::mmap(place, bytes, PROT_NONE, flags, -1, 0);
  insist(start != MAP_FAILED, "mmap", "the host has no addresses left");
  return static_cast<std::byte*>(start);
}

std::byte* first_address() {
  static std::byte* const first = map_nothing(nullptr, kAddressBytes);
  return first;
}

bool is_ours(const void* address) {
  return address >= first_address() && address < first_address() + kAddressBytes;
}

/// The access is then made again, and ends the process where a debugger can see it.
void explain_fault(int /*signal*/, siginfo_t* details, void* /*context*/) {
  constexpr std::string_view kText =
      "stand-in: the host touched device memory, or a kernel touched memory that is not "
      "allocated\n";
  if (is_ours(details->si_addr)) std::ignore = ::write(STDERR_FILENO, kText.data(), kText.size());
}

int make_poison() {
  const int file = ::memfd_create("poison", MFD_CLOEXEC);
  std::vector<std::byte> piece(kPoisonBytes / 64);
  deferred::poison(piece);
  for (size_t written = 0; written < kPoisonBytes; written += piece.size()) {
    insist(::write(file, piece.data(), piece.size()) == std::ssize(piece), "memfd_create",
           "the host has no memory left");
  }
  return file;
}

}  // namespace

Memory::Memory() : next_(first_address() + page_size()) {
  struct sigaction action{};
  action.sa_sigaction = explain_fault;
  action.sa_flags = SA_SIGINFO | SA_RESETHAND;
  ::sigaction(SIGSEGV, &action, nullptr);
}

void* Memory::allocate(size_t bytes, int gpu) {
  if (poison_ < 0) poison_ = make_poison();
  const size_t mapped = in_pages(bytes);
  std::byte* start = std::exchange(next_, next_ + mapped + page_size());
  insist(is_ours(next_), "cudaMalloc", "the stand-in has no addresses left");
  const int access = gpu == kPinned || is_open_ ? PROT_READ | PROT_WRITE : PROT_NONE;
  for (size_t done = 0; done < mapped; done += kPoisonBytes) {
    const void* piece = ::mmap(start + done, std::min(kPoisonBytes, mapped - done), access,
                               MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, poison_, 0);
    insist(piece != MAP_FAILED, "mmap", "the host has no memory left");
  }
  blocks_.emplace(start, Block{start, bytes, gpu});
  return start;
}

void Memory::release(const Block& block) {
  blocks_.erase(map_nothing(block.start, in_pages(block.bytes)));
}

size_t Memory::taken(int gpu) const {
  size_t bytes = 0;
  for (const auto& [start, block] : blocks_) bytes += block.gpu == gpu ? block.bytes : 0;
  return bytes;
}

const Memory::Block* Memory::find(const void* address, size_t bytes, const char* call) const {
  insist(address != nullptr, call, "an address is null");
  if (!is_ours(address)) return nullptr;
  const auto* first = static_cast<const std::byte*>(address);
  const auto after = blocks_.upper_bound(first);
  const Block* block = after == blocks_.begin() ? nullptr : &std::prev(after)->second;
  insist(block != nullptr && first <= block->start + block->bytes, call,
         "the memory was freed, or never allocated");
  const size_t left = block->start + block->bytes - first;
  if (bytes > left)
    refuse("{}: {} bytes pass the end of an allocation by {}", call, bytes, bytes - left);
  return block;
}

void Memory::check_reach(const void* address, size_t bytes, int gpu, const char* call) const {
  const Block* block = find(address, bytes, call);
  insist(block != nullptr, call, "an operand is in pageable host memory");
  insist(block->gpu == gpu || block->gpu == kPinned, call, "an operand is on another GPU");
}

bool Memory::is_address(const void* word) {
  const auto value = reinterpret_cast<uintptr_t>(word);
  if (is_ours(word)) return true;
  if (value >> 40 == 0 || value >> 48 != 0) return false;  // A count, or floating-point bits.
  unsigned char resident = 0;
  auto* page = static_cast<std::byte*>(const_cast<void*>(word)) - value % page_size();
  return ::mincore(page, 1, &resident) == 0;
}

void Memory::protect(bool open) {
  if (std::exchange(is_open_, open) == open) return;
  for (const auto& [start, block] : blocks_) {
    if (block.gpu == kPinned) continue;
    const int access = open ? PROT_READ | PROT_WRITE : PROT_NONE;
    insist(::mprotect(block.start, in_pages(block.bytes), access) == 0, "mprotect",
           "the host has no memory left");
  }
}

}  // namespace bevatron::stand_in
