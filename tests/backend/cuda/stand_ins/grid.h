#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <span>
#include <utility>

// Kernels on the host: each thread of a block is a fiber, which gives way at shuffles and barriers.

namespace bevatron::stand_in {

/// CUDA's built-in variables.
struct Place {
  uint3 thread;
  uint3 block;
  dim3 block_size;
  dim3 grid_size;
};

// These three are for a running kernel.
const Place& place();
uint32_t shuffle_xor(uint32_t mask, uint32_t word, int distance);
void synchronize_block();

/// A kernel without its type. It is this plain since it is compiled for every kernel.
struct Entry {
  void (*function)();
  void (*call)(void (*function)(), void* const* arguments);
  std::span<const size_t> argument_sizes;
  /// Null where the compiler cannot. Padding may hold stale addresses, which would be refused.
  /// GCC 12 misplaces any that follows an array of over 64 bytes, so a kernel must have none there.
  void (*clear_padding)(void* const* arguments) = nullptr;
};

/// Copies the arguments. Those of their words that are addresses must be in the GPU's reach.
void queue_launch(const Entry& entry, dim3 grid_size, dim3 block_size, void** arguments,
                  size_t shared_bytes, cudaStream_t handle);

template <class... Arguments, size_t... Index>
Entry entry_of(void (*function)(Arguments...), std::index_sequence<Index...>) {
  static constexpr size_t kSizes[] = {sizeof(Arguments)...};
  const auto call = [](void (*untyped)(), void* const* arguments) {
    reinterpret_cast<decltype(function)>(untyped)(*static_cast<Arguments*>(arguments[Index])...);
  };
  Entry entry{reinterpret_cast<void (*)()>(function), call, kSizes};
#if __has_builtin(__builtin_clear_padding)
  entry.clear_padding = [](void* const* arguments) {
    (__builtin_clear_padding(static_cast<Arguments*>(arguments[Index])), ...);
  };
#endif
  return entry;
}

/// cudaLaunchKernel, for a function whose type is known.
template <class... Arguments>
cudaError_t launch(void (*function)(Arguments...), dim3 grid_size, dim3 block_size,
                   void** arguments, size_t shared_bytes, cudaStream_t stream) {
  queue_launch(entry_of(function, std::index_sequence_for<Arguments...>{}), grid_size, block_size,
               arguments, shared_bytes, stream);
  return cudaSuccess;
}

}  // namespace bevatron::stand_in
