#pragma once

#include <memory>

#include "comm/gloo/transport.h"
#include "comm/mesh.h"

namespace bevatron {

/// This rank's groups over a connected transport. It communicates nothing, and a group starts its
/// threads when it first needs them.
Mesh make_gloo_mesh(const std::shared_ptr<Transport>& transport, MeshShape shape);

}  // namespace bevatron
