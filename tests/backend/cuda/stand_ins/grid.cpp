// Fibers change with _longjmp, since swapcontext() makes a system call each time. The fortified
// _longjmp refuses to change stacks.
#undef _FORTIFY_SOURCE

#include "backend/cuda/stand_ins/grid.h"

#include <ucontext.h>

#include <array>
#include <climits>
#include <csetjmp>
#include <cstring>
#include <numeric>

#include "backend/cuda/stand_ins/driver.h"

namespace bevatron::stand_in {
namespace {

constexpr int kWarpSize = 32;
constexpr unsigned kMostThreads = 1024;
constexpr size_t kStackBytes = (64 << 10) + 320;  // Odd, so that the stacks share no cache set.

struct Launch {
  Entry entry;
  dim3 grid_size;
  dim3 block_size;
  std::vector<std::vector<const void*>> copies;  ///< Of the arguments, as words.
  std::vector<void*> arguments;                  ///< The starts of those.
};

enum class Stop { shuffle, barrier, end };

/// Runs one block at a time. Blocks, warps and lanes go backwards, and a warp runs as far ahead of
/// the others as the barriers allow.
class Multiprocessor {
 public:
  void run(const Launch& launch) {
    launch_ = &launch;
    const dim3 size = place_.block_size = launch.block_size;
    const dim3 grid = place_.grid_size = launch.grid_size;
    const int threads = static_cast<int>(size.x * size.y * size.z);
    for (int i = 0; i < threads; ++i) fibers_[i].index = unravel(i, size);
    for (uint64_t block = uint64_t{grid.x} * grid.y * grid.z; block-- > 0;) {
      place_.block = unravel(block, grid);
      run_block(threads);
    }
  }

  const Place& place() const { return place_; }

  /// Hands over to the next lower lane, and from a warp's first back to run_warp().
  [[gnu::noinline]] void stop(Stop where) {
    Fiber& fiber = fibers_[current_];
    fiber.stop = where;
    if (_setjmp(fiber.state) != 0) return;
    if (current_ % kWarpSize == 0) _longjmp(scheduler_, 1);
    resume(current_ - 1);
  }

  uint32_t shuffle_xor(uint32_t word, int distance) {
    fibers_[current_].offered = word;
    stop(Stop::shuffle);
    return warp_words_[(current_ ^ distance) % kWarpSize];
  }

 private:
  struct Fiber {
    std::unique_ptr<std::byte[]> stack;
    std::jmp_buf state;
    uint3 index;
    Stop stop;
    uint32_t offered;
  };

  static uint3 unravel(uint64_t index, dim3 size) {
    return {static_cast<unsigned>(index % size.x), static_cast<unsigned>(index / size.x % size.y),
            static_cast<unsigned>(index / size.x / size.y)};
  }

  void run_block(int threads) {
    const int last_warp = (threads - 1) / kWarpSize * kWarpSize;
    for (Stop all = Stop::barrier; all != Stop::end;) {
      all = run_warp(last_warp, threads - last_warp);
      for (int first = last_warp - kWarpSize; first >= 0; first -= kWarpSize) {
        insist(run_warp(first, kWarpSize) == all, "__syncthreads", "only some warps reach it");
      }
    }
  }

  /// Until its next barrier or its end.
  Stop run_warp(int first, int lanes) {
    for (;;) {
      run_lanes_from(first + lanes - 1);
      const Stop all = fibers_[first].stop;
      for (int lane = 0; lane < lanes; ++lane) {
        insist(fibers_[first + lane].stop == all, "a kernel",
               "only some lanes of a warp reach a shuffle or a barrier");
        warp_words_[lane] = fibers_[first + lane].offered;
      }
      if (all != Stop::shuffle) return all;
      insist(lanes == kWarpSize, "__shfl_xor_sync", "the mask names lanes that the block lacks");
    }
  }

  [[gnu::noinline]] void run_lanes_from(int thread) {
    if (_setjmp(scheduler_) == 0) resume(thread);
  }

  void resume(int thread) {
    Fiber& fiber = fibers_[current_ = thread];
    place_.thread = fiber.index;
    if (fiber.stack) _longjmp(fiber.state, 1);
    start(fiber);
  }

  [[gnu::noinline]] static void start(Fiber& fiber) {
    fiber.stack = std::make_unique_for_overwrite<std::byte[]>(kStackBytes);
    ucontext_t context;
    ::getcontext(&context);
    context.uc_stack = {.ss_sp = fiber.stack.get(), .ss_size = kStackBytes};
    context.uc_link = nullptr;
    ::makecontext(&context, run_threads, 0);
    ::setcontext(&context);
  }

  /// The life of a fiber.
  static void run_threads();

  std::array<Fiber, kMostThreads> fibers_{};
  std::array<uint32_t, kWarpSize> warp_words_{};
  std::jmp_buf scheduler_;
  const Launch* launch_ = nullptr;
  Place place_;
  int current_ = 0;
};

/// Only tasks use it, and they run one at a time.
Multiprocessor& multiprocessor() {
  static auto& only = *new Multiprocessor;
  return only;
}

void Multiprocessor::run_threads() {
  for (Multiprocessor& self = multiprocessor();; self.stop(Stop::end)) {
    const Launch& launch = *self.launch_;
    launch.entry.call(launch.entry.function, launch.arguments.data());
  }
}

bool is_within(dim3 size, dim3 most) {
  return size.x >= 1 && size.y >= 1 && size.z >= 1 && size.x <= most.x && size.y <= most.y &&
         size.z <= most.z;
}

}  // namespace

const Place& place() { return multiprocessor().place(); }

uint32_t shuffle_xor(uint32_t mask, uint32_t word, int distance) {
  insist(mask == UINT32_MAX, "__shfl_xor_sync", "the stand-in shuffles only whole warps");
  insist(distance >= 0 && distance < kWarpSize, "__shfl_xor_sync", "the lane is in another warp");
  return multiprocessor().shuffle_xor(word, distance);
}

void synchronize_block() { multiprocessor().stop(Stop::barrier); }

void queue_launch(const Entry& entry, dim3 grid_size, dim3 block_size, void** arguments,
                  size_t shared_bytes, cudaStream_t handle) {
  const Call call("cudaLaunchKernel");
  const StreamState& stream = call.current_stream(handle);
  call.insist(is_within(grid_size, {INT_MAX, 65535, 65535}), "the grid's size is invalid");
  call.insist(is_within(block_size, {kMostThreads, kMostThreads, 64}) &&
                  block_size.x * block_size.y * block_size.z <= kMostThreads,
              "the block's size is invalid");
  call.insist(shared_bytes == 0, "the stand-in has no dynamic shared memory");
  call.insist(std::reduce(entry.argument_sizes.begin(), entry.argument_sizes.end()) <= 4096,
              "the arguments exceed CUDA 12.0's 4 KiB");

  const auto launch = std::make_shared<Launch>(Launch{entry, grid_size, block_size});
  for (const size_t size : entry.argument_sizes) {
    void* copy = static_cast<void*>(launch->copies.emplace_back(size / sizeof(void*) + 1).data());
    launch->arguments.push_back(std::memcpy(copy, *arguments++, size));
  }
  if (entry.clear_padding != nullptr) {
    entry.clear_padding(launch->arguments.data());
    for (const std::vector<const void*>& words : launch->copies) {
      for (const void* word : words) {
        if (Memory::is_address(word)) call.memory().check_reach(word, 0, stream.gpu, call.name());
      }
    }
  }
  call.submit(stream, {.run = [launch] { multiprocessor().run(*launch); }});
}

}  // namespace bevatron::stand_in
