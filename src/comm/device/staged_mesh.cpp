#include "comm/device/staged_mesh.h"

#include <vector>

#include "comm/device/device_group.h"

namespace bevatron {
namespace {

/// Pinned memory that a transfer fills, and its place on the device.
struct Landing {
  Tensor arrived;
  Tensor target;
};

/// A transfer between hosts, whose results then go back to the device.
class StagedWork final : public Pending::Work {
 public:
  StagedWork(AsyncBackend& backend, Pending transfer, std::vector<Landing> landings)
      : backend_(backend), transfer_(std::move(transfer)), landings_(std::move(landings)) {}

  ~StagedWork() override {
    if (std::uncaught_exceptions() > exceptions_at_start_) return;
    try {
      wait();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next transfer fails too.
    }
  }

  bool done() const override { return transfer_.done(); }

  void wait() override {
    const std::vector<Landing> landings = std::exchange(landings_, {});
    transfer_.wait();
    for (const auto& [arrived, target] : landings) backend_.from_pinned(arrived, target);
  }

 private:
  AsyncBackend& backend_;
  Pending transfer_;
  std::vector<Landing> landings_;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

class StagedGroup final : public DeviceGroup {
 public:
  StagedGroup(Communicator& host, AsyncBackend& backend) : DeviceGroup(host), backend_(backend) {}

  Pending all_reduce(Tensor values, Reduction reduction, std::string_view what) override {
    return stage(values, Part::all, Part::all, [&](const Tensor& staging) {
      return on_host().all_reduce(staging, reduction, what);
    });
  }
  Pending all_gather(Tensor whole, std::string_view what) override {
    return stage(whole, Part::own, Part::all,
                 [&](const Tensor& staging) { return on_host().all_gather(staging, what); });
  }
  Pending reduce_scatter(Tensor whole, std::string_view what) override {
    return stage(whole, Part::all, Part::own,
                 [&](const Tensor& staging) { return on_host().reduce_scatter(staging, what); });
  }
  Pending all_to_all(std::span<const Tensor> sent, std::span<const Tensor> received,
                     std::string_view what) override {
    require(std::ssize(sent) == size() && std::ssize(received) == size(), "a tensor for each rank");
    std::vector<Tensor> leaving(size());
    std::vector<Tensor> arriving(size());
    std::vector<Landing> landings;
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank()) continue;
      leaving[peer] = backend_.pinned(sent[peer].dtype(), sent[peer].shape());
      backend_.device().compute().copy(sent[peer], leaving[peer]);
      arriving[peer] = backend_.pinned(received[peer].dtype(), received[peer].shape());
      landings.push_back({arriving[peer], received[peer]});
    }
    backend_.synchronize();
    return Pending(std::make_unique<StagedWork>(
        backend_, on_host().all_to_all(leaving, arriving, what), std::move(landings)));
  }
  Pending broadcast(Tensor values, int root, std::string_view what) override {
    const bool sends = rank() == root;
    return stage(values, sends ? Part::all : Part::none, sends ? Part::none : Part::all,
                 [&](const Tensor& staging) { return on_host().broadcast(staging, root, what); });
  }
  Pending send(Tensor values, int peer, Channel channel, std::string_view what) override {
    return stage(values, Part::all, Part::none, [&](const Tensor& staging) {
      return on_host().send(staging, peer, channel, what);
    });
  }
  Pending receive(Tensor values, int peer, Channel channel, std::string_view what) override {
    return stage(values, Part::none, Part::all, [&](const Tensor& staging) {
      return on_host().receive(staging, peer, channel, what);
    });
  }

 private:
  enum class Part { none, own, all };

  Tensor part_of(const Tensor& tensor, Part part) const {
    if (part == Part::none) return {};
    return part == Part::own ? own_block(tensor) : tensor;
  }

  Pending stage(const Tensor& tensor, Part leaving, Part arriving,
                const std::function<Pending(const Tensor& staging)>& transfer) {
    const Tensor staging = backend_.pinned(tensor.dtype(), tensor.shape());
    if (leaving != Part::none) {
      backend_.device().compute().copy(part_of(tensor, leaving), part_of(staging, leaving));
      backend_.synchronize();
    }
    std::vector<Landing> landings;
    if (arriving != Part::none)
      landings.push_back({part_of(staging, arriving), part_of(tensor, arriving)});
    return Pending(std::make_unique<StagedWork>(backend_, transfer(staging), std::move(landings)));
  }

  AsyncBackend& backend_;
};

}  // namespace

Mesh make_staged_mesh(Mesh& host, AsyncBackend& backend) {
  return map_groups(host, [&](Communicator& group, const char* /*name*/) {
    return std::make_unique<StagedGroup>(group, backend);
  });
}

}  // namespace bevatron
