#include "comm/device/staged_mesh.h"

#include "comm/device/device_group.h"

namespace bevatron {
namespace {

/// A transfer between hosts, whose result then goes back to the device.
class StagedWork final : public Pending::Work {
 public:
  /// `arrived` and `target` are absent where nothing arrives.
  StagedWork(AsyncBackend& backend, Pending transfer, Tensor arrived, Tensor target)
      : backend_(backend),
        transfer_(std::move(transfer)),
        arrived_(std::move(arrived)),
        target_(std::move(target)) {}

  ~StagedWork() override {
    if (std::uncaught_exceptions() > exceptions_at_start_) return;
    try {
      wait();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next transfer fails too.
    }
  }

  bool done() const override { return transfer_.done(); }

  void wait() override {
    const Tensor target = std::exchange(target_, {});
    transfer_.wait();
    if (target) backend_.from_pinned(arrived_, target);
  }

 private:
  AsyncBackend& backend_;
  Pending transfer_;
  Tensor arrived_;
  Tensor target_;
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
    return Pending(std::make_unique<StagedWork>(
        backend_, transfer(staging), part_of(staging, arriving), part_of(tensor, arriving)));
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
