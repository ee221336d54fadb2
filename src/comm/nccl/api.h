#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <string>

// The part of NCCL's C interface that is used here, so that this code builds, and runs against a
// stand-in, without the CUDA toolkit. A test compares it with nccl.h where that is installed.

namespace bevatron::nccl {

enum class Result : int { success = 0 };
enum class Type : int { u8 = 1, f16 = 6, f32 = 7, f64 = 8, bf16 = 9 };
enum class Operator : int { sum = 0, max = 2 };

struct UniqueId {
  std::array<char, 128> bytes;
};

using Comm = struct OpaqueComm*;
using StreamHandle = struct OpaqueStream*;

/// Counts are in elements. Every call that takes a stream returns once its work is queued there.
struct Api {
  std::string version;

  const char* (*get_error_string)(Result result);
  const char* (*get_last_error)(Comm comm);
  Result (*get_unique_id)(UniqueId* id);
  Result (*comm_init_rank)(Comm* comm, int ranks, UniqueId id, int rank);
  Result (*comm_get_async_error)(Comm comm, Result* error);
  Result (*comm_destroy)(Comm comm);
  Result (*comm_abort)(Comm comm);

  Result (*all_reduce)(const void* from, void* to, size_t count, Type, Operator, Comm,
                       StreamHandle);
  Result (*reduce_scatter)(const void* from, void* to, size_t block, Type, Operator, Comm,
                           StreamHandle);
  Result (*all_gather)(const void* from, void* to, size_t block, Type, Comm, StreamHandle);
  Result (*broadcast)(const void* from, void* to, size_t count, Type, int root, Comm, StreamHandle);
  Result (*send)(const void* from, size_t count, Type, int peer, Comm, StreamHandle);
  Result (*recv)(void* to, size_t count, Type, int peer, Comm, StreamHandle);
  /// The calls of one thread between these two are queued at the end, as one operation whose
  /// messages do not wait for each other.
  Result (*group_start)();
  Result (*group_end)();
};

/// Opens libnccl.so.2 for good. Throws if it is missing or too old.
Api load();

/// Has NCCL start the kernels of all communicators in the order in which they were issued, without
/// which those that share a GPU may deadlock. Call it before starting any thread.
void ask_for_launch_order();

/// Keeps NCCL from listening where the job has no need of it, unless the user's variables say
/// otherwise. Call it before starting any thread.
void close_needless_ports(bool on_one_host);

}  // namespace bevatron::nccl
