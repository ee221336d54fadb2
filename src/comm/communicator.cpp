#include "comm/communicator.h"
#include <algorithm>
#include <vector>

namespace bevatron {
namespace {

class SeveralMessages final : public Pending::Work {
 public:
  bool done() const override { return std::ranges::all_of(messages, &Pending::done); }
  void wait() override {
    for (Pending& message : messages) message.wait();
  }

  std::vector<Pending> messages;
};

class LoneCommunicator final : public Communicator {
 public:
  int rank() const override { return 0; }
  int size() const override { return 1; }
  Pending all_reduce(Tensor, Reduction, std::string_view) override { return {}; }
  Pending all_gather(Tensor, std::string_view) override { return {}; }
  Pending reduce_scatter(Tensor, std::string_view) override { return {}; }
  Pending broadcast(Tensor, int, std::string_view) override { return {}; }
  Pending send(Tensor, int, Channel, std::string_view) override { no_peer(); }
  Pending receive(Tensor, int, Channel, std::string_view) override { no_peer(); }

 private:
  [[noreturn]] static void no_peer() {
    fail_invariant("a lone rank has no peer", std::source_location::current());
  }
};

}  // namespace

// In each round the ranks pair off, and the lower of a pair sends first. That is one common order,
// so it also suits messages that block.
Pending Communicator::all_to_all(std::span<const Tensor> sent, std::span<const Tensor> received,
                                 std::string_view what) {
  require(std::ssize(sent) == size() && std::ssize(received) == size(), "a tensor for each rank");
  auto work = std::make_unique<SeveralMessages>();
  for (int round = 0; round < size(); ++round) {
    const int peer = (round + size() - rank()) % size();
    if (peer == rank()) continue;
    for (const bool sends : {rank() < peer, rank() > peer}) {
      const Tensor& values = sends ? sent[peer] : received[peer];
      if (values.count() == 0) continue;
      work->messages.push_back(sends ? send(values, peer, Channel::forward, what)
                                     : receive(values, peer, Channel::forward, what));
    }
  }
  return Pending(std::move(work));
}

std::unique_ptr<Communicator> make_lone_communicator() {
  return std::make_unique<LoneCommunicator>();
}

}  // namespace bevatron
