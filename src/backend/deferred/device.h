#pragma once

#include <map>

#include "backend/backend.h"
#include "backend/deferred/scheduler.h"
#include "backend/stream.h"

namespace bevatron::deferred {

/// Those who wait for events. Streams that are made later count on from `upload_stream`.
enum Waiter : int { host_thread = -1, compute_stream, upload_stream };

struct DeviceOptions {
  /// Devices that wait for each other share one.
  std::shared_ptr<Scheduler> scheduler;
  std::string identity = "simulated";
  /// Optional. Which waits for an event of `stream` to leave out, to show that they are needed.
  std::function<bool(int waiter, int stream)> loses_wait;
};

class DeferredDevice;

/// Its handle() is its own address.
class DeferredStream final : public Stream {
 public:
  DeferredStream(DeferredDevice& device, int number);
  ~DeferredStream() override;

  std::shared_ptr<Event> record() override;
  void wait(const Event& event) override;
  void copy(const Tensor& from, const Tensor& to) override;
  void* handle() override { return this; }

  DeferredDevice& device() const { return device_; }
  void submit(Task task);

 private:
  class Point;

  DeferredDevice& device_;
  int number_;
  std::shared_ptr<Scheduler::Queue> queue_;
};

/// A device made of host memory and a host backend. The addresses that it hands out fault when
/// touched, and the bytes behind them start as NaN.
class DeferredDevice final : public Device {
 public:
  DeferredDevice(std::unique_ptr<Backend> executor, DeviceOptions options)
      : executor_(std::move(executor)), options_(std::move(options)) {}

  std::string identity() const override { return options_.identity; }
  DeferredStream& compute() override { return compute_; }
  std::unique_ptr<Stream> make_stream() override;
  std::shared_ptr<std::byte> device_region(int64_t bytes) override;
  std::shared_ptr<std::byte> pinned_region(int64_t bytes) override;

  Scheduler& scheduler() const { return *options_.scheduler; }
  /// What runs the ops. Only tasks may use it while there are any.
  Backend& executor() const { return *executor_; }
  bool holds(const Tensor& tensor) const { return region_of(tensor) != nullptr; }
  /// The memory behind a tensor of this device, for a task. It does not keep the tensor alive.
  Tensor reach(const Tensor& tensor) const;

  /// How often the host has waited, and has asked for more memory.
  int64_t synchronisations() const { return synchronisations_; }
  int64_t regions() const { return std::ssize(device_regions_) + std::ssize(pinned_regions_); }

 private:
  friend class DeferredStream;

  /// `bytes` of addresses that fault, and then as many of memory.
  struct Region {
    std::shared_ptr<std::byte> start;
    int64_t bytes;
  };

  const Region* region_of(const Tensor& tensor) const;
  bool loses_wait(int waiter, int stream) const {
    return options_.loses_wait && options_.loses_wait(waiter, stream);
  }

  std::unique_ptr<Backend> executor_;
  DeviceOptions options_;
  std::map<const std::byte*, Region> device_regions_;
  std::vector<std::shared_ptr<std::byte>> pinned_regions_;
  std::atomic<int64_t> synchronisations_ = 0;
  int stream_count_ = 1;
  DeferredStream compute_{*this, compute_stream};
};

/// Fills host memory with bytes that read as NaN, or as -1.
void poison(std::span<std::byte> bytes);

}  // namespace bevatron::deferred
