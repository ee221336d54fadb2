#pragma once

#include <memory>
#include <vector>

#include "comm/control/socket.h"

namespace gloo::transport {
class Context;
}  // namespace gloo::transport

namespace bevatron {

/// A Gloo context over connections that are already made, one to each rank but `rank`. Left to
/// connect by itself, Gloo would take whoever calls first for the peer. `address` is one of this
/// host's.
std::shared_ptr<gloo::transport::Context> make_gloo_context(int rank, std::vector<Socket> sockets,
                                                            const std::string& address);

}  // namespace bevatron
