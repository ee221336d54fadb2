#pragma once

#include "backend/async_backend.h"
#include "comm/mesh.h"

namespace bevatron {

/// Groups that copy a device's tensors to pinned memory and send them through the groups of `host`.
/// The host waits for the device before each message, but any ranks can use it, even on one GPU.
Mesh make_staged_mesh(Mesh& host, AsyncBackend& backend);

}  // namespace bevatron
