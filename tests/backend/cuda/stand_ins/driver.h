#pragma once

#include <cuda_runtime_api.h>

#include <mutex>

#include "backend/cuda/stand_ins/handles.h"
#include "backend/cuda/stand_ins/memory.h"
#include "backend/cuda/stand_ins/settings.h"
#include "backend/cuda/stand_ins/wire.h"
#include "backend/deferred/scheduler.h"

namespace bevatron::stand_in {

using Queue = deferred::Scheduler::Queue;

struct StreamState {
  int gpu;
  std::shared_ptr<Queue> queue;
};

/// The end of what a stream held at some time.
struct Point {
  static Point end_of(const StreamState& stream) { return {stream.queue, stream.queue->submitted}; }
  bool is_reached() const { return !queue || queue->completed >= count; }

  std::shared_ptr<Queue> queue;
  int64_t count = 0;
};

/// One call of a stand-in, with the only access to this process's GPUs while it lasts.
///
/// Queued work runs inside calls, late and in the scheduler's unkind order, and device memory is
/// closed again before they return. Once the host has long queued nothing, another thread runs what
/// is left, since other ranks may be waiting for it.
class Call {
 public:
  explicit Call(const char* name);
  ~Call();

  const char* name() const { return name_; }
  void insist(bool holds, const char* rule) const { stand_in::insist(holds, name_, rule); }

  const Settings& settings() const;
  Memory& memory() const;

  /// Refuses a second GPU: a rank has one, and its context would take another rank's memory.
  void choose_gpu(int gpu) const;
  void allow_several_gpus(bool allowed) const;
  /// The calling thread's. Refuses a thread that chose none if the process works on another than
  /// the first, where CUDA would silently take memory for a context.
  int gpu() const;
  /// What cudaGetLastError() would give this thread.
  cudaError_t& last_error() const;

  cudaStream_t make_stream() const;
  void destroy_stream(cudaStream_t handle) const;
  const StreamState& stream(cudaStream_t handle) const;
  /// Also refuses a stream that is not on the calling thread's GPU.
  const StreamState& current_stream(cudaStream_t handle) const;

  /// What `task.ready` answers may change only through other tasks, wires and calls.
  void submit(const StreamState& stream, deferred::Task task) const;
  /// The wire is pumped for as long as it has another owner.
  void attach(const std::shared_ptr<Wire>& wire) const;
  /// These let other threads make calls meanwhile.
  void wait_until(const std::function<bool()>& is_over);
  void wait_for_gpu(int gpu);
  void pause();

 private:
  struct Driver;

  static Driver& the_driver();
  static void run_while_host_is_away();
  /// Runs tasks until `is_enough` or until none can start.
  void advance(const std::function<bool()>& is_enough) const;

  const char* name_;
  Driver& driver_;
  std::unique_lock<std::mutex> lock_;
};

}  // namespace bevatron::stand_in
