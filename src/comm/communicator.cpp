#include "comm/communicator.h"

namespace bevatron {
namespace {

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

Pending Communicator::all_to_all(std::span<const Tensor> /*sent*/,
                                 std::span<const Tensor> /*received*/, std::string_view /*what*/) {
  require(size() == 1, "a group of several ranks has an all-to-all of its own");
  return {};
}

std::unique_ptr<Communicator> make_lone_communicator() {
  return std::make_unique<LoneCommunicator>();
}

}  // namespace bevatron
