#include "comm/gloo/gloo_mesh.h"

#include <algorithm>
#include <map>

#include "comm/gloo/algorithms.h"
#include "comm/gloo/lane.h"
#include "comm/gloo/reduce.h"

namespace bevatron {
namespace {

/// Tags hold everything that the ranks of an operation must agree on. Calls that disagree then
/// never meet, and are reported as a deadlock instead of mixing unrelated bytes.
class GlooCommunicator final : public Communicator {
 public:
  GlooCommunicator(std::shared_ptr<Transport> transport, const char* name, std::vector<int> members)
      : transport_(std::move(transport)),
        name_(name),
        members_(std::move(members)),
        rank_(std::ranges::find(members_, transport_->rank()) - members_.begin()),
        algorithms_(std::make_shared<Algorithms>(members_, rank_)) {}

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(members_.size()); }

  Pending all_reduce(Tensor values, Reduction reduction, std::string_view what) override {
    require(can_reduce(values.dtype()), "all-reduce of a type that is not floating-point");
    return collective(reduction == Reduction::sum ? "all-reduce" : "all-reduce (max)", 0, values,
                      what,
                      [=](Algorithms& run, const Call& call) { run.all_reduce(call, reduction); });
  }

  Pending all_gather(Tensor whole, std::string_view what) override {
    require(whole.count() % size() == 0, "all-gather of unequal blocks");
    return collective("all-gather", 0, whole, what,
                      [](Algorithms& run, const Call& call) { run.all_gather(call); });
  }

  Pending reduce_scatter(Tensor whole, std::string_view what) override {
    require(can_reduce(whole.dtype()), "reduce-scatter of a type that is not floating-point");
    require(whole.count() % size() == 0, "reduce-scatter of unequal blocks");
    return collective("reduce-scatter", 0, whole, what,
                      [](Algorithms& run, const Call& call) { run.reduce_scatter(call); });
  }

  // Each rank starts with the next, so that not everyone turns to rank 0 first.
  Pending all_to_all(std::span<const Tensor> sent, std::span<const Tensor> received,
                     std::string_view what) override {
    require(std::ssize(sent) == size() && std::ssize(received) == size(), "a tensor for each rank");
    constexpr const char* kKind = "all-to-all";
    std::vector<Tensor> held;
    std::vector<Block> blocks;
    int64_t sent_bytes = 0;
    for (int step = 1; step < size(); ++step) {
      const int peer = (rank_ + step) % size();
      for (const bool sending : {false, true}) {
        const std::span<std::byte> bytes =
            held.emplace_back(sending ? sent[peer] : received[peer]).bytes();
        blocks.push_back({bytes, members_[peer], tag_for(bytes).with(kKind).value, sending});
      }
      sent_bytes += sent[peer].byte_count();
    }
    return lane({}).submit({std::string(what), kKind, name_, sent_bytes}, std::move(held),
                           [blocks = std::move(blocks)](Transfers& transfers) {
                             for (const Block& block : blocks) block.post(transfers);
                           });
  }

  Pending broadcast(Tensor values, int root, std::string_view what) override {
    require(root >= 0 && root < size(), "broadcast from outside the group");
    return collective("broadcast", root, values, what,
                      [=](Algorithms& run, const Call& call) { run.broadcast(call, root); });
  }

  Pending send(Tensor values, int peer, Channel channel, std::string_view what) override {
    return message({peer, channel, true}, values, what);
  }

  Pending receive(Tensor values, int peer, Channel channel, std::string_view what) override {
    return message({peer, channel, false}, values, what);
  }

 private:
  using Call = Algorithms::Call;

  /// Each route has a lane of its own. Collectives take the route to no rank in particular.
  struct Route {
    int peer = kNoRank;
    Channel channel = Channel::forward;
    bool sending = false;

    auto operator<=>(const Route&) const = default;
  };

  /// Bytes on their way to or from a rank of the world.
  struct Block {
    std::span<std::byte> bytes;
    int peer = kNoRank;
    uint64_t tag = 0;
    bool sending = false;

    void post(Transfers& transfers) const {
      sending ? transfers.send(bytes, peer, tag) : transfers.receive(bytes, peer, tag);
    }
  };

  template <class Algorithm>
  Pending collective(const char* kind, int root, const Tensor& tensor, std::string_view what,
                     Algorithm algorithm) {
    const std::span<std::byte> bytes = tensor.bytes();
    if (bytes.empty()) return {};
    const DType dtype = tensor.dtype();
    const RandomKey tag = tag_for(bytes).with(kind).with(root).with(name_of(dtype));
    return lane({}).submit({std::string(what), kind, name_, tensor.byte_count()}, {tensor},
                           [=, algorithms = algorithms_](Transfers& transfers) {
                             algorithm(*algorithms, {transfers, tag, bytes, dtype});
                           });
  }

  Pending message(Route route, const Tensor& tensor, std::string_view what) {
    require(route.peer >= 0 && route.peer < size() && route.peer != rank_, "no such peer");
    const std::span<std::byte> bytes = tensor.bytes();
    if (bytes.empty()) return {};
    const uint64_t tag = tag_for(bytes).with(static_cast<uint64_t>(route.channel)).value;
    return lane(route).submit(
        {std::string(what), route.sending ? "send" : "receive", name_, tensor.byte_count()},
        {tensor},
        [block = Block{bytes, members_[route.peer], tag, route.sending}](Transfers& transfers) {
          block.post(transfers);
        });
  }

  RandomKey tag_for(std::span<std::byte> bytes) const {
    return RandomKey{}.with(name_).with(bytes.size());
  }

  Lane& lane(Route route) {
    std::shared_ptr<Lane>& found = lanes_[route];
    if (!found) found = std::make_shared<Lane>(transport_);
    return *found;
  }

  std::shared_ptr<Transport> transport_;
  const char* name_;
  std::vector<int> members_;
  int rank_;
  std::shared_ptr<Algorithms> algorithms_;  // Used by the collectives' lane alone.
  std::map<Route, std::shared_ptr<Lane>> lanes_;
};

}  // namespace

Mesh make_gloo_mesh(const std::shared_ptr<Transport>& transport, MeshShape shape) {
  return make_mesh(shape, transport->rank(), [&](const GroupSpec& spec, const RankGroup& ranks) {
    std::vector<int> members(ranks.size);
    for (int index = 0; index < ranks.size; ++index) members[index] = ranks.member(index);
    return std::make_shared<GlooCommunicator>(transport, spec.name, std::move(members));
  });
}

}  // namespace bevatron
