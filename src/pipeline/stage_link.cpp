#include "pipeline/stage_link.h"

#include <array>

namespace bevatron {
namespace {

constexpr int64_t kMaxTensors = 7;

/// The count, then each tensor's type, rows and columns.
using Header = std::array<int64_t, 1 + 3 * kMaxTensors>;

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
  Header header{std::ssize(tensors)};
  int64_t* field = &header[1];
  for (const Tensor& tensor : tensors) {
    *field++ = static_cast<int64_t>(tensor.dtype());
    *field++ = tensor.rows();
    *field++ = tensor.cols();
  }
  std::vector<Pending>& parts = sending_.emplace_back();
  const auto send_part = [&](const Tensor& tensor) {
    parts.push_back(ranks_.send(tensor, neighbour(true), channel_, what()));
  };
  send_part(backend_.upload(Tensor::borrow<int64_t>(header)));
  for (const Tensor& tensor : tensors) send_part(tensor);
}

std::vector<Tensor> StageLink::receive() {
  const auto receive_part = [&](DType dtype, Shape shape) {
    Tensor tensor = backend_.empty(dtype, shape);
    ranks_.receive(tensor, neighbour(false), channel_, what()).wait();
    return tensor;
  };
  const Tensor header = backend_.to_host(receive_part(DType::i64, {std::tuple_size_v<Header>}));
  const int64_t* field = header.data<int64_t>();
  std::vector<Tensor> tensors(*field++);
  for (Tensor& tensor : tensors) {
    tensor = receive_part(static_cast<DType>(field[0]), {field[1], field[2]});
    field += 3;
  }
  return tensors;
}

void StageLink::drain_to(size_t messages) {
  while (!sending_.empty() && (sending_.size() > messages || sending_.front().back().done())) {
    for (Pending& part : sending_.front()) part.wait();
    sending_.pop_front();
  }
}

}  // namespace bevatron
