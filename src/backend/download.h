#pragma once

#include "backend/backend.h"
#include "backend/stream.h"

namespace bevatron {

/// A tensor's values on their way to the host. Unlike to_host(), waiting for them does not wait for
/// the ops queued in the meantime, which must leave the tensor as it is.
class Download {
 public:
  Download(Backend& backend, const Tensor& tensor);
  Download(const Download&) = delete;
  Download& operator=(const Download&) = delete;
  ~Download();

  const Tensor& wait();

 private:
  Tensor host_;
  std::shared_ptr<Event> arrival_;
};

}  // namespace bevatron
