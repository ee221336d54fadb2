#include "backend/cuda/stand_ins/clique.h"

#include <sstream>

namespace bevatron::stand_in {

std::map<int, Peer> join_clique(Call& call, const std::string& name, int rank, int ranks,
                                const std::string& gpu) {
  const auto door_of = [&](int owner) {
    return Endpoint::local(fmt::format("{}-{}", name, owner));
  };
  const Socket door = Socket::listen(door_of(rank));
  call.insist(static_cast<bool>(door), "two processes claim the same rank");

  // Each rank calls the lower ones, and is called by the higher ones.
  std::map<int, Peer> peers;
  std::vector<std::shared_ptr<Wire>> strangers;
  const auto greet = [&](Socket socket) {
    if (!socket) return false;
    call.attach(strangers.emplace_back(std::make_shared<Wire>(std::move(socket))));
    strangers.back()->send(fmt::format("{} {} {}", rank, ranks, gpu));
    return true;
  };
  const auto recognise = [&](const std::shared_ptr<Wire>& wire) {
    wire->pump();
    if (!wire->has_message()) return false;
    std::istringstream greeting(wire->take_message());
    int their_rank = 0;
    int their_ranks = 0;
    Peer peer{wire};
    std::getline(greeting >> their_rank >> their_ranks >> std::ws, peer.gpu);
    call.insist(their_ranks == ranks, "the ranks disagree on how many they are");
    peers.emplace(their_rank, std::move(peer));
    return true;
  };
  for (int called = 0;; call.pause()) {
    while (called < rank && greet(Socket::connect(door_of(called), 0))) ++called;
    while (greet(door.accept())) continue;
    std::erase_if(strangers, recognise);
    if (std::ssize(peers) == ranks - 1) return peers;
  }
}

}  // namespace bevatron::stand_in
