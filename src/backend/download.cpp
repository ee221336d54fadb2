#include "backend/download.h"

#include <utility>

#include "backend/async_backend.h"

namespace bevatron {

Download::Download(Backend& backend, const Tensor& tensor) {
  AsyncBackend* async = backend.async();
  if (async == nullptr) {
    host_ = backend.to_host(tensor);
    return;
  }
  host_ = async->pinned(tensor.dtype(), tensor.shape());
  async->device().compute().copy(tensor, host_);
  arrival_ = async->device().compute().record();
}

Download::~Download() {
  try {
    wait();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a failed device copies nothing more.
  }
}

const Tensor& Download::wait() {
  if (const auto arrival = std::exchange(arrival_, nullptr)) arrival->wait();
  return host_;
}

}  // namespace bevatron
