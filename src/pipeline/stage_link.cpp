#include "pipeline/stage_link.h"

#include <algorithm>

namespace bevatron {
namespace {

constexpr int64_t kMaxTensors = 7;

/// The count, then each tensor's type, rows and columns.
constexpr int64_t kHeaderFields = 1 + 3 * kMaxTensors;

}  // namespace

int StageLink::neighbour(bool downstream) const {
  const int step = downstream == (channel_ == Channel::forward) ? 1 : ranks_.size() - 1;
  return (ranks_.rank() + step) % ranks_.size();
}

std::string_view StageLink::what() const {
  return channel_ == Channel::forward ? "the pipeline's activations" : "the pipeline's gradients";
}

void StageLink::send(const std::vector<Tensor>& tensors) {
  require(std::ssize(tensors) <= kMaxTensors, "too many tensors between stages");
  const Tensor header = Tensor::on_host(DType::i64, {kHeaderFields});
  std::ranges::fill(header.values<int64_t>(), 0);
  auto* field = header.data<int64_t>();
  *field++ = std::ssize(tensors);
  for (const Tensor& tensor : tensors) {
    *field++ = static_cast<int64_t>(tensor.dtype());
    *field++ = tensor.rows();
    *field++ = tensor.cols();
  }
  std::vector<Pending>& parts = sending_.emplace_back();
  parts.push_back(ranks_.on_host().send(header, neighbour(true), channel_, what()));
  for (const Tensor& tensor : tensors) {
    parts.push_back(ranks_.send(tensor, neighbour(true), channel_, what()));
  }
}

void StageLink::expect() {
  const Tensor header = Tensor::on_host(DType::i64, {kHeaderFields});
  ranks_.on_host().receive(header, neighbour(false), channel_, what()).wait();
  const auto* field = header.data<int64_t>();
  Incoming& message = expected_.emplace_back();
  message.tensors.resize(*field++);
  for (Tensor& tensor : message.tensors) {
    tensor = backend_.empty(static_cast<DType>(field[0]), {field[1], field[2]});
    message.parts.push_back(ranks_.receive(tensor, neighbour(false), channel_, what()));
    field += 3;
  }
}

std::vector<Tensor> StageLink::receive() {
  if (expected_.empty()) expect();
  Incoming message = std::move(expected_.front());
  expected_.pop_front();
  for (Pending& part : message.parts) part.wait();
  return std::move(message.tensors);
}

void StageLink::drain_to(size_t messages) {
  while (!sending_.empty() && (sending_.size() > messages || sending_.front().back().done())) {
    for (Pending& part : sending_.front()) part.wait();
    sending_.pop_front();
  }
}

}  // namespace bevatron
