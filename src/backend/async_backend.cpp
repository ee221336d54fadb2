#include "backend/async_backend.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace bevatron {
namespace {

constexpr int64_t kTransferRegionBytes = int64_t{32} << 20;

void copy_bytes(const Tensor& from, const Tensor& to) {
  const int64_t rows = from.contiguous() ? 1 : from.rows();
  for (int64_t row = 0; row < rows && from.count() > 0; ++row) {
    std::memcpy(to.address(row), from.address(row), from.byte_count() / rows);
  }
}

}  // namespace

AsyncBackend::AsyncBackend(std::unique_ptr<Device> device, int64_t region_bytes)
    : device_(std::move(device)),
      upload_stream_(device_->make_stream()),
      arena_([this](int64_t bytes) { return device_->device_region(bytes); }, region_bytes),
      pinned_([this](int64_t bytes) { return device_->pinned_region(bytes); },
              std::min(region_bytes, kTransferRegionBytes)),
      uploads_([this](int64_t bytes) { return upload_region(bytes); },
               std::min(region_bytes, kTransferRegionBytes)) {}

AsyncBackend::~AsyncBackend() {
  try {
    synchronize();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a failed device runs nothing more.
  }
}

std::shared_ptr<std::byte> AsyncBackend::upload_region(int64_t bytes) {
  try {
    return device_->device_region(bytes);
  } catch (const OutOfMemory&) {
    arena_.return_empty_regions();
    return device_->device_region(bytes);
  }
}

MemoryUse AsyncBackend::memory_use() const {
  const MemoryUse& ops = arena_.use();
  const MemoryUse& uploads = uploads_.use();
  return {ops.in_use + uploads.in_use, ops.peak + uploads.peak, ops.reserved + uploads.reserved};
}

Tensor AsyncBackend::upload(const Tensor& host) {
  reclaim();
  const Tensor source = pinned(host.dtype(), host.shape());
  copy_bytes(host, source);
  const Tensor block = uploads_.allocate(host.dtype(), host.shape());
  upload_stream_->copy(source, block);
  copying_.push_back({upload_stream_->record(), {source}});
  device_->compute().wait(*copying_.back().event);

  if (host.dtype() == DType::i32) uploaded_indices_.emplace(block.address(), source);
  std::shared_ptr<void> storage(block.address(), [this, block](void*) {
    uploaded_indices_.erase(block.address());
    dropped_uploads_.push_back(block);
  });
  return {std::move(storage), block.address(), host.dtype(), host.shape()};
}

void AsyncBackend::from_pinned(const Tensor& staging, const Tensor& tensor) {
  reclaim();
  device_->compute().copy(staging, tensor);
  retiring_.push_back({device_->compute().record(), {staging}});
}

void AsyncBackend::reclaim() {
  if (!dropped_uploads_.empty()) {
    retiring_.push_back({device_->compute().record(), std::exchange(dropped_uploads_, {})});
  }
  for (std::deque<Held>* queue : {&copying_, &retiring_}) {
    while (!queue->empty() && queue->front().event->done()) queue->pop_front();
  }
}

Tensor AsyncBackend::uploaded_values(const Tensor& tensor) {
  const auto after = uploaded_indices_.upper_bound(tensor.address());
  if (after == uploaded_indices_.begin() || !tensor.contiguous()) return to_host(tensor);
  const auto& [start, values] = *std::prev(after);
  const int64_t first = (tensor.address() - start) / size_of(values.dtype());
  if (first + tensor.count() > values.count()) return to_host(tensor);
  return values.flatten().slice_rows(first, tensor.count()).reshape(tensor.shape());
}

Tensor AsyncBackend::to_host(const Tensor& tensor) {
  Tensor host = staging_for(tensor);
  device_->compute().copy(tensor, host);
  synchronize();
  return host;
}

Tensor AsyncBackend::staging_for(const Tensor& tensor) {
  return Tensor::on_host(tensor.dtype(), tensor.shape());
}

void AsyncBackend::from_host(const Tensor& staging, const Tensor& tensor) {
  device_->compute().copy(staging, tensor);
  synchronize();
}

}  // namespace bevatron
