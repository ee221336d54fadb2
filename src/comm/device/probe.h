#pragma once

#include "backend/backend.h"
#include "comm/mesh.h"

namespace bevatron {

/// Sends known values through every kind of operation that each group is used for, and throws if
/// others arrive. It also makes the connections that a library opens on first use. Collective.
void probe_mesh(Mesh& mesh, Backend& backend);

}  // namespace bevatron
