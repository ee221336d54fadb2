#pragma once

#include "comm/mesh.h"
#include "comm/nccl/session.h"

namespace bevatron::nccl {

/// Groups that run on NCCL, each on a stream of its own, and never block the host. They find each
/// other through the groups of `host`. Collective.
Mesh make_mesh(Mesh& host, Device& device, const Api& api, Watch watch);

/// One such group, even for a lone rank.
std::unique_ptr<Communicator> make_group(Communicator& host, const char* name, Device& device,
                                         const Api& api);

}  // namespace bevatron::nccl
