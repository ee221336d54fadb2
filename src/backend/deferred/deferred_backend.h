#pragma once

#include "backend/async_backend.h"
#include "backend/deferred/device.h"

namespace bevatron::deferred {

/// A simulated GPU, to test the code around the ops without one. It gives the same bits as
/// `executor`, a host backend, provided that its user keeps the rules of streams: the ops run late
/// and out of order, the host cannot read their memory, and whatever is dropped is poisoned.
std::unique_ptr<AsyncBackend> make_backend(std::unique_ptr<Backend> executor,
                                           DeviceOptions options);

}  // namespace bevatron::deferred
