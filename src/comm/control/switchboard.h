#pragma once

#include <functional>
#include <span>
#include <vector>

#include "comm/control/handshake.h"

namespace bevatron {

/// Connects a rank to every other. It admits only callers who hold its invitation, and listens no
/// longer than it lives.
class Switchboard {
 public:
  /// Listens on `interface` if it is not empty, and otherwise on the numeric `address`.
  Switchboard(int rank, int size, const std::string& address, const std::string& interface);

  /// What another rank needs in order to call this one. It holds a secret.
  std::string invitation() const;
  const Endpoint& endpoint() const { return endpoint_; }

  /// Takes each rank's invitation, and returns a connection to each rank but this one. Several
  /// times a second it tells `on_wait` a rank that is still missing; that may throw.
  std::vector<Socket> connect(std::span<const std::string> invitations,
                              const std::function<void(int awaited)>& on_wait);

 private:
  int rank_;
  int size_;
  std::string token_ = random_token();
  Lobby lobby_;
  Endpoint endpoint_;
};

}  // namespace bevatron
