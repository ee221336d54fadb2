#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "tensor/tensor.h"

namespace bevatron {

/// A point in a stream's queue. Any thread may use it, and it may be dropped before it is reached.
class Event {
 public:
  virtual ~Event() = default;

  /// Whether all that was queued before it has run. Never blocks.
  virtual bool done() const = 0;
  /// Blocks the host until done(): a synchronisation.
  virtual void wait() const = 0;
};

/// A queue of work that a device runs in order, later. Nothing but events orders two streams.
class Stream {
 public:
  virtual ~Stream() = default;

  virtual std::shared_ptr<Event> record() = 0;
  /// What is queued from now on runs after `event`. The host does not wait.
  virtual void wait(const Event& event) = 0;
  /// Between host and device, either way. Both have one type and shape, and may be strided or
  /// empty. The caller keeps both alive, and leaves the host's side alone, until the copy has run.
  virtual void copy(const Tensor& from, const Tensor& to) = 0;
  /// For libraries that queue work themselves: a cudaStream_t.
  virtual void* handle() = 0;
};

/// The queues and the raw memory of a device that runs behind the host.
class Device {
 public:
  virtual ~Device() = default;

  /// Equal for two processes only if they use the same device.
  virtual std::string identity() const = 0;
  /// Where the backend queues its ops.
  virtual Stream& compute() = 0;
  /// Another stream, for transfers; its work goes before compute's where both are ready.
  virtual std::unique_ptr<Stream> make_stream() = 0;
  /// These two are an Arena's sources. Pinned memory is host memory that copies can use while the
  /// host goes on. A device region may be dropped while ops that use it are still queued.
  virtual std::shared_ptr<std::byte> device_region(int64_t bytes) = 0;
  virtual std::shared_ptr<std::byte> pinned_region(int64_t bytes) = 0;
  /// Makes this the device of the calling thread, for libraries that ask which that is.
  virtual void make_current() {}
};

}  // namespace bevatron
