// The CUDA runtime's functions for devices, memory, streams and events. What a sound program may
// meet, such as a full GPU, is an error code; everything else that the manual forbids is refused.

#include <algorithm>
#include <chrono>
#include <climits>
#include <cstring>

#include "backend/cuda/stand_ins/driver.h"

namespace bevatron::stand_in {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kCapability = 90;
constexpr int kGreatestPriority = -5;

struct EventState {
  int gpu;
  bool is_timed;
  Point point;                              ///< Reached, until it is recorded.
  std::shared_ptr<Clock::time_point> time;  ///< Null until then.
};

/// Only inside a Call.
Handles<cudaEvent_t, EventState>& events() {
  static auto& events = *new Handles<cudaEvent_t, EventState>("event");
  return events;
}

EventState& event_of(const Call& call, cudaEvent_t handle) {
  call.gpu();
  return events().at(handle, call.name());
}

cudaError_t report(const Call& call, cudaError_t error) { return call.last_error() = error; }

bool exists(const Call& call, int gpu) {
  return gpu >= 0 && gpu < std::ssize(call.settings().gpus);
}

size_t free_bytes(const Call& call) {
  return call.settings().memory - call.memory().taken(call.gpu());
}

/// Like the real ones, it first waits for all work on the GPU.
cudaError_t release(const char* name, void* address, bool pinned) {
  Call call(name);
  const int current = call.gpu();
  if (address == nullptr) return cudaSuccess;
  const Memory::Block* block = call.memory().find(address, 0, name);
  call.insist(
      block != nullptr && block->start == address && pinned == (block->gpu == Memory::kPinned),
      "the address is not one that its allocator returned");
  call.wait_for_gpu(pinned ? current : block->gpu);
  call.memory().release(*block);
  return cudaSuccess;
}

/// One side of a copy.
struct Rows {
  const void* start;
  size_t pitch;
};

/// Even pageable memory is read and written late, which the manual allows.
cudaError_t queue_copy(const Call& call, Rows to, Rows from, size_t width, size_t height,
                       cudaMemcpyKind kind, cudaStream_t handle) {
  const StreamState& stream = call.stream(handle);
  if (width == 0 || height == 0) return cudaSuccess;
  const auto extent = [=](Rows rows) { return (height - 1) * rows.pitch + width; };
  const auto is_on_gpu = [=](const Call& during, Rows rows) {
    const Memory::Block* block = during.memory().find(rows.start, extent(rows), during.name());
    return block != nullptr && block->gpu != Memory::kPinned;
  };
  const int direction = (is_on_gpu(call, from) ? cudaMemcpyDeviceToHost : 0) |
                        (is_on_gpu(call, to) ? cudaMemcpyHostToDevice : 0);
  call.insist(kind == cudaMemcpyDefault || kind == direction,
              "the direction does not match the addresses");
  auto* target = static_cast<std::byte*>(const_cast<void*>(to.start));
  const auto* source = static_cast<const std::byte*>(from.start);
  call.insist(target + width <= source || source + width <= target, "the two sides overlap");
  const auto copy = [=] {
    for (size_t row = 0; row < height; ++row) {
      std::memcpy(target + row * to.pitch, source + row * from.pitch, width);
    }
  };
  call.submit(stream, {.run = copy});
  return cudaSuccess;
}

std::pair<const char*, const char*> name_and_text(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return {"cudaSuccess", "no error"};
    case cudaErrorMemoryAllocation: return {"cudaErrorMemoryAllocation", "out of memory"};
    case cudaErrorInvalidConfiguration:
      return {"cudaErrorInvalidConfiguration", "invalid configuration argument"};
    case cudaErrorNoDevice: return {"cudaErrorNoDevice", "no CUDA-capable device is detected"};
    case cudaErrorInvalidDevice: return {"cudaErrorInvalidDevice", "invalid device ordinal"};
    case cudaErrorNotReady: return {"cudaErrorNotReady", "device not ready"};
    default: return {"unrecognized error code", "unrecognized error code"};
  }
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

const char* cudaGetErrorName(cudaError_t error) { return name_and_text(error).first; }
const char* cudaGetErrorString(cudaError_t error) { return name_and_text(error).second; }
cudaError_t cudaGetLastError() { return std::exchange(Call(__func__).last_error(), cudaSuccess); }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  const Call call(__func__);
  *count = static_cast<int>(call.settings().gpus.size());
  return *count > 0 ? cudaSuccess : report(call, cudaErrorNoDevice);
}

cudaError_t cudaSetDevice(int gpu) {
  const Call call(__func__);
  if (!exists(call, gpu)) return report(call, cudaErrorInvalidDevice);
  call.choose_gpu(gpu);
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* gpu) {
  *gpu = Call(__func__).gpu();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int gpu) {
  const Call call(__func__);
  if (!exists(call, gpu)) return report(call, cudaErrorInvalidDevice);
  *properties = {};
  std::ranges::copy("stand-in", properties->name);
  std::memcpy(properties->uuid.bytes, &call.settings().gpus[gpu], sizeof(int));
  properties->totalGlobalMem = call.settings().memory;
  properties->major = kCapability / 10;
  properties->minor = kCapability % 10;
  properties->multiProcessorCount = 1;
  properties->l2CacheSize = 64 << 10;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int gpu) {
  cudaDeviceProp properties{};
  if (const cudaError_t status = cudaGetDeviceProperties(&properties, gpu)) return status;
  const std::map<cudaDeviceAttr, int> values{
      {cudaDevAttrComputeCapabilityMajor, properties.major},
      {cudaDevAttrComputeCapabilityMinor, properties.minor},
      {cudaDevAttrMultiProcessorCount, properties.multiProcessorCount},
      {cudaDevAttrL2CacheSize, properties.l2CacheSize}};
  insist(values.contains(attribute), __func__, "the stand-in lacks this attribute");
  *value = values.at(attribute);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  Call call(__func__);
  call.wait_for_gpu(call.gpu());
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const Call call(__func__);
  *free = free_bytes(call);
  *total = call.settings().memory;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  const Call call(__func__);
  if (bytes > free_bytes(call)) return report(call, cudaErrorMemoryAllocation);
  *address = bytes == 0 ? nullptr : call.memory().allocate(bytes, call.gpu());
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** address, size_t bytes) {
  const Call call(__func__);
  call.gpu();
  *address = bytes == 0 ? nullptr : call.memory().allocate(bytes, Memory::kPinned);
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) { return release(__func__, address, false); }
cudaError_t cudaFreeHost(void* address) { return release(__func__, address, true); }

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return queue_copy(Call(__func__), {to, bytes}, {from, bytes}, bytes, 1, kind, stream);
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                              size_t width, size_t height, cudaMemcpyKind kind,
                              cudaStream_t stream) {
  const Call call(__func__);
  call.insist(width <= std::min(to_pitch, from_pitch), "the width exceeds a pitch");
  call.insist(std::max(to_pitch, from_pitch) <= INT_MAX, "a pitch exceeds the largest allowed");
  return queue_copy(call, {to, to_pitch}, {from, from_pitch}, width, height, kind, stream);
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t handle) {
  const Call call(__func__);
  const StreamState& stream = call.stream(handle);
  if (bytes == 0) return cudaSuccess;
  call.memory().check_reach(address, bytes, stream.gpu, __func__);
  call.submit(stream, {.run = [=] { std::memset(address, value, bytes); }});
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  Call(__func__).gpu();
  *least = 0;
  *greatest = kGreatestPriority;
  return cudaSuccess;
}

/// A priority is only a hint, so the stand-in ignores it.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  const Call call(__func__);
  call.insist(flags == cudaStreamNonBlocking, "the stand-in has only non-blocking streams");
  *stream = call.make_stream();
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const Call call(__func__);
  call.gpu();
  call.destroy_stream(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Call call(__func__);
  call.wait_until([end = Point::end_of(call.stream(stream))] { return end.is_reached(); });
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  const Call call(__func__);
  call.insist(flags == cudaEventWaitDefault, "these flags are only for capturing a graph");
  const Point point = event_of(call, event).point;
  call.submit(call.stream(stream), {.ready = [point] { return point.is_reached(); }});
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  const Call call(__func__);
  call.insist((flags & ~(cudaEventDisableTiming | cudaEventBlockingSync)) == 0,
              "the stand-in lacks these flags");
  *event = events().add({call.gpu(), (flags & cudaEventDisableTiming) == 0});
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const Call call(__func__);
  call.gpu();
  events().remove(event, __func__);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t on) {
  const Call call(__func__);
  const StreamState& stream = call.stream(on);
  EventState& event = event_of(call, handle);
  call.insist(event.gpu == stream.gpu, "the event and the stream are on different GPUs");
  if (event.is_timed) {
    event.time = std::make_shared<Clock::time_point>();
    call.submit(stream, {.run = [time = event.time] { *time = Clock::now(); }});
  }
  event.point = Point::end_of(stream);
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Call call(__func__);
  return event_of(call, event).point.is_reached() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Call call(__func__);
  call.wait_until([point = event_of(call, event).point] { return point.is_reached(); });
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t from, cudaEvent_t to) {
  const Call call(__func__);
  const EventState& start = event_of(call, from);
  const EventState& end = event_of(call, to);
  call.insist(start.is_timed && end.is_timed, "an event was made without timing");
  call.insist(start.time && end.time, "an event was never recorded");
  call.insist(start.gpu == end.gpu, "the events are on different GPUs");
  if (!start.point.is_reached() || !end.point.is_reached()) return cudaErrorNotReady;
  *milliseconds = std::chrono::duration<float, std::milli>(*end.time - *start.time).count();
  return cudaSuccess;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace bevatron::stand_in
