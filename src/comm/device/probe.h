#pragma once

#include "backend/backend.h"
#include "comm/mesh.h"

namespace bevatron {

/// Sends known values through every kind of operation that each group is used for, and throws if
/// others arrive. It also makes the connections that a library opens on first use. Collective.
void probe_mesh(Mesh& mesh, Backend& backend);

/// The same for the collectives of one group, whatever its size.
void probe_group(Communicator& group, const char* name, Backend& backend);

}  // namespace bevatron
