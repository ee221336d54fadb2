#include "comm/control/switchboard.h"

#include <sstream>

namespace bevatron {
namespace {

constexpr double kTickSeconds = 0.1;
constexpr double kConnectSeconds = 2;
constexpr int kConnectTries = 30;

Socket listen_for_peers(const std::string& address, const std::string& interface) {
  const std::optional<Endpoint> point =
      interface.empty() ? Endpoint::resolve(address, 0) : Endpoint::of_interface(interface);
  if (!point) {
    fail<UsageError>(
        "GLOO_SOCKET_IFNAME={} is no network interface of this host that has an address; see `ip "
        "address`",
        interface);
  }
  Socket listener = Socket::listen(*point);
  if (!listener) {
    fail("cannot listen on {}: {}. Choose an interface with GLOO_SOCKET_IFNAME", point->address(),
         system_message(listener.error()));
  }
  return listener;
}

/// A call to one peer, made again for as long as the peer's lobby drops it.
class PeerCall {
 public:
  PeerCall(int peer, const std::string& invitation) : peer_(peer) {
    std::string address;
    int port = 0;
    std::istringstream(invitation) >> address >> port >> token_;
    point_ = Endpoint::resolve(address, port);
  }

  /// The link, once the peer has proved itself.
  std::optional<Link> advance() {
    if (!handshake_) redial();
    if (!handshake_) return std::nullopt;
    switch (handshake_->advance()) {
      case Handshake::State::accepted: return std::move(handshake_->link());
      case Handshake::State::dropped: handshake_.reset(); return std::nullopt;
      case Handshake::State::pending: return std::nullopt;
      default: give_up("something else answers there");
    }
  }

  void add_interests(std::vector<pollfd>& interests) {
    if (handshake_) interests.push_back(handshake_->link().interest());
  }

 private:
  void redial() {
    Socket socket = Socket::connect(point_, kConnectSeconds);
    const int error = socket.error();
    if (socket) {
      handshake_.emplace(std::move(socket), Credentials{Secret(token_)});
    } else if ((error != ETIMEDOUT && error != ECONNRESET) || ++failures_ == kConnectTries) {
      give_up(system_message(error));
    }
  }

  [[noreturn]] void give_up(std::string_view reason) const {
    fail(
        "cannot connect to rank {} at {}: {}. Choose an interface that reaches it with "
        "GLOO_SOCKET_IFNAME",
        peer_, point_.describe(), reason);
  }

  int peer_;
  Endpoint point_;
  std::string token_;
  std::optional<Handshake> handshake_;
  int failures_ = 0;
};

}  // namespace

Switchboard::Switchboard(int rank, int size, const std::string& address,
                         const std::string& interface)
    : rank_(rank),
      size_(size),
      lobby_(listen_for_peers(address, interface), {Secret(token_)}, "", size),
      endpoint_(lobby_.endpoint()) {}

std::string Switchboard::invitation() const {
  return fmt::format("{} {} {}", endpoint_.address(), endpoint_.port(), token_);
}

std::vector<Socket> Switchboard::connect(std::span<const std::string> invitations,
                                         const std::function<void(int awaited)>& on_wait) {
  // A rank calls those below it one by one, and meanwhile answers those above.
  std::vector<Socket> sockets(size_);
  std::optional<PeerCall> call;
  AwakeClock awake;
  for (int awaited = 0;;) {
    for (Lobby::Arrival& arrival : lobby_.collect(awake.lap(1))) {
      const int peer = arrival.hello.rank;
      if (peer > rank_ && peer < size_) sockets[peer] = arrival.link.release();
    }
    while (awaited < size_ && (awaited == rank_ || sockets[awaited])) ++awaited;
    if (awaited == size_) return sockets;
    on_wait(awaited);

    std::vector<pollfd> interests;
    if (awaited < rank_) {
      if (!call) call.emplace(awaited, invitations[awaited]);
      if (std::optional<Link> link = call->advance()) {
        link->send(Hello{.rank = rank_, .world_size = size_});
        sockets[awaited] = link->release();
        call.reset();
        continue;
      }
      call->add_interests(interests);
    }
    lobby_.add_interests(interests);
    wait_for_events(interests, kTickSeconds);
  }
}

}  // namespace bevatron
