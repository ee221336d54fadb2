#include "backend/deferred/device.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "base/numbers.h"

namespace bevatron::deferred {
namespace {

/// Maps `hidden` bytes that fault, and then `bytes` of poison. Both are whole pages.
std::shared_ptr<std::byte> map_memory(int64_t hidden, int64_t bytes) {
  const int64_t size = hidden + bytes;
  void* start = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) fail("out of memory on the simulated device: {}", system_message(errno));
  std::shared_ptr<std::byte> region(static_cast<std::byte*>(start),
                                    [size](std::byte* first) { ::munmap(first, size); });
  require(::mprotect(start, hidden, PROT_NONE) == 0, "cannot hide the simulated device's memory");
  poison({region.get() + hidden, static_cast<size_t>(bytes)});
  return region;
}

/// The shape and stride of `tensor` at another address, owning nothing.
Tensor view_at(std::byte* address, const Tensor& tensor) {
  return Tensor(nullptr, address, tensor.dtype(), {tensor.rows(), tensor.row_stride()})
      .slice_cols(0, tensor.cols());
}

}  // namespace

void poison(std::span<std::byte> bytes) { std::ranges::fill(bytes, std::byte{0xff}); }

class DeferredStream::Point final : public Event {
 public:
  explicit Point(const DeferredStream& stream)
      : device_(&stream.device_),
        stream_(stream.number_),
        queue_(stream.queue_),
        count_(queue_->submitted) {}

  int stream() const { return stream_; }
  bool done() const override { return queue_->completed >= count_; }

  void wait() const override {
    if (count_ > queue_->awaited) {
      queue_->awaited = count_;
      ++device_->synchronisations_;
    }
    if (device_->loses_wait(host_thread, stream_)) return;
    device_->scheduler().run_until(*queue_, count_);
    device_->scheduler().check();
  }

 private:
  DeferredDevice* device_;
  int stream_;
  std::shared_ptr<Scheduler::Queue> queue_;
  int64_t count_;
};

DeferredStream::DeferredStream(DeferredDevice& device, int number)
    : device_(device), number_(number), queue_(device.scheduler().add_queue(&device)) {}

DeferredStream::~DeferredStream() { device_.scheduler().run_until(*queue_, queue_->submitted); }

void DeferredStream::submit(Task task) { device_.scheduler().submit(*queue_, std::move(task)); }

std::shared_ptr<Event> DeferredStream::record() { return std::make_shared<Point>(*this); }

void DeferredStream::wait(const Event& event) {
  const auto& point = dynamic_cast<const Point&>(event);
  if (device_.loses_wait(number_, point.stream())) return;
  submit({.ready = [point] { return point.done(); }});
}

void DeferredStream::copy(const Tensor& from, const Tensor& to) {
  require(from.dtype() == to.dtype() && from.shape() == to.shape(), "a copy changes the tensor");
  if (from.count() == 0) return;
  require(device_.holds(from) != device_.holds(to), "a copy is not between host and device");
  const auto reach = [&](const Tensor& side) {
    return device_.holds(side) ? device_.reach(side) : view_at(side.address(), side);
  };
  submit({.run = [source = reach(from), target = reach(to)] {
    for (int64_t row = 0; row < source.rows(); ++row) {
      std::memcpy(target.address(row), source.address(row), source.byte_count() / source.rows());
    }
  }});
}

std::unique_ptr<Stream> DeferredDevice::make_stream() {
  return std::make_unique<DeferredStream>(*this, stream_count_++);
}

std::shared_ptr<std::byte> DeferredDevice::device_region(int64_t bytes) {
  bytes = round_up(bytes, ::sysconf(_SC_PAGESIZE));
  std::shared_ptr<std::byte> start = map_memory(bytes, bytes);
  device_regions_.emplace(start.get(), Region{start, bytes});
  return start;
}

std::shared_ptr<std::byte> DeferredDevice::pinned_region(int64_t bytes) {
  return pinned_regions_.emplace_back(map_memory(0, round_up(bytes, ::sysconf(_SC_PAGESIZE))));
}

const DeferredDevice::Region* DeferredDevice::region_of(const Tensor& tensor) const {
  const auto after = device_regions_.upper_bound(tensor.address());
  if (after == device_regions_.begin()) return nullptr;
  const auto& [start, region] = *std::prev(after);
  return tensor.address() < start + region.bytes ? &region : nullptr;
}

Tensor DeferredDevice::reach(const Tensor& tensor) const {
  if (!tensor) return {};
  if (tensor.count() == 0) return view_at(tensor.address(), tensor);
  const Region* region = region_of(tensor);
  require(region != nullptr, "the device was given a tensor in host memory");
  return view_at(tensor.address() + region->bytes, tensor);
}

}  // namespace bevatron::deferred
