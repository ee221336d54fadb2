#include "comm/nccl/nccl_mesh.h"

#include <algorithm>
#include <vector>

#include "comm/device/device_group.h"

namespace bevatron::nccl {
namespace {

Type type_to_reduce(DType dtype) {
  switch (dtype) {
    case DType::f16: return Type::f16;
    case DType::bf16: return Type::bf16;
    case DType::f32: return Type::f32;
    case DType::f64: return Type::f64;
    default: fail_invariant("a reduction is not floating-point", std::source_location::current());
  }
}

/// Work on another stream. Its tensors stay taken until the compute stream has waited for it.
class StreamWork final : public Pending::Work {
 public:
  StreamWork(Stream& compute, std::shared_ptr<Event> end, std::vector<Tensor> tensors)
      : compute_(compute), end_(std::move(end)), tensors_(std::move(tensors)) {}

  ~StreamWork() override {
    try {
      wait();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a failed device runs nothing more.
    }
  }

  bool done() const override { return !end_ || end_->done(); }

  void wait() override {
    if (const auto end = std::exchange(end_, nullptr)) compute_.wait(*end);
  }

 private:
  Stream& compute_;
  std::shared_ptr<Event> end_;
  std::vector<Tensor> tensors_;
};

/// Collectives of one tensor are in place, and operations that only move data count it in bytes.
class NcclGroup final : public DeviceGroup {
 public:
  NcclGroup(Communicator& host, const char* name, std::shared_ptr<Session> session)
      : DeviceGroup(host),
        session_(std::move(session)),
        api_(session_->api()),
        link_(session_->open(agree_on_id(name), rank(), size(), name)) {}

  bool messages_may_block() const override { return true; }

  Pending all_reduce(Tensor values, Reduction reduction, std::string_view what) override {
    return queue(what, "ncclAllReduce", values, api_.all_reduce, values.address(), values.address(),
                 values.count(), type_to_reduce(values.dtype()),
                 reduction == Reduction::sum ? Operator::sum : Operator::max);
  }
  Pending all_gather(Tensor whole, std::string_view what) override {
    const Tensor own = own_block(whole);
    return queue(what, "ncclAllGather", whole, api_.all_gather, own.address(), whole.address(),
                 own.byte_count(), Type::u8);
  }
  Pending reduce_scatter(Tensor whole, std::string_view what) override {
    const Tensor own = own_block(whole);
    return queue(what, "ncclReduceScatter", whole, api_.reduce_scatter, whole.address(),
                 own.address(), own.count(), type_to_reduce(whole.dtype()), Operator::sum);
  }
  Pending all_to_all(std::span<const Tensor> sent, std::span<const Tensor> received,
                     std::string_view what) override {
    require(std::ssize(sent) == size() && std::ssize(received) == size(), "a tensor for each rank");
    std::vector<Tensor> held(sent.begin(), sent.end());
    held.insert(held.end(), received.begin(), received.end());
    return queue_call(what, "ncclSend and ncclRecv", std::move(held), [&](StreamHandle stream) {
      if (const Result start = api_.group_start(); start != Result::success) return start;
      const Result posted = post_messages(sent, received, stream);
      const Result end = api_.group_end();  // Even after a failure, or the group would stay open.
      return posted != Result::success ? posted : end;
    });
  }
  Pending broadcast(Tensor values, int root, std::string_view what) override {
    return queue(what, "ncclBroadcast", values, api_.broadcast, values.address(), values.address(),
                 values.byte_count(), Type::u8, root);
  }
  // NCCL has no channels, and needs none while all ranks keep to one order.
  Pending send(Tensor values, int peer, Channel /*channel*/, std::string_view what) override {
    return queue(what, "ncclSend", values, api_.send, values.address(), values.byte_count(),
                 Type::u8, peer);
  }
  Pending receive(Tensor values, int peer, Channel /*channel*/, std::string_view what) override {
    return queue(what, "ncclRecv", values, api_.recv, values.address(), values.byte_count(),
                 Type::u8, peer);
  }

 private:
  UniqueId agree_on_id(const char* name) {
    constexpr std::string_view kWhat = "linking the GPUs";
    UniqueId id{};
    if (rank() == 0) {
      session_->call({kWhat, "ncclGetUniqueId", name}, [&] { return api_.get_unique_id(&id); });
    }
    on_host().broadcast(Tensor(nullptr, &id, DType::u8, {sizeof(id)}), 0, kWhat).wait();
    return id;
  }

  Result post_messages(std::span<const Tensor> sent, std::span<const Tensor> received,
                       StreamHandle stream) const {
    Result result = Result::success;
    for (int peer = 0; peer < size() && result == Result::success; ++peer) {
      if (peer == rank()) continue;
      const Tensor& out = sent[peer];
      const Tensor& in = received[peer];
      if (out.count() > 0) {
        result = api_.send(out.address(), out.byte_count(), Type::u8, peer, link_.comm, stream);
      }
      if (in.count() > 0 && result == Result::success) {
        result = api_.recv(in.address(), in.byte_count(), Type::u8, peer, link_.comm, stream);
      }
    }
    return result;
  }

  template <class Function, class... Arguments>
  Pending queue(std::string_view what, const char* name, const Tensor& tensor, Function function,
                Arguments... arguments) {
    if (tensor.count() == 0) return {};
    return queue_call(what, name, {tensor}, [&](StreamHandle stream) {
      return function(arguments..., link_.comm, stream);
    });
  }

  /// Has the work of `call` run on this group's stream, after the ops that are queued so far.
  Pending queue_call(std::string_view what, const char* name, std::vector<Tensor> tensors,
                     const std::function<Result(StreamHandle)>& call) {
    require(std::ranges::all_of(tensors, &Tensor::contiguous), "a strided tensor cannot travel");
    const Label label{what, name, link_.group};
    Stream& compute = session_->device().compute();
    Stream& stream = *link_.stream;
    stream.wait(*compute.record());
    session_->call(label, [&] { return call(static_cast<StreamHandle>(stream.handle())); });
    const std::shared_ptr<Event> end = stream.record();
    session_->await(label, end);
    return Pending(std::make_unique<StreamWork>(compute, end, std::move(tensors)));
  }

  std::shared_ptr<Session> session_;
  const Api& api_;
  const Session::Link& link_;
};

}  // namespace

Mesh make_mesh(Mesh& host, Device& device, const Api& api, Watch watch) {
  const auto session = std::make_shared<Session>(api, device, std::move(watch));
  return map_groups(host, [&](Communicator& group, const char* name) {
    return std::make_unique<NcclGroup>(group, name, session);
  });
}

std::unique_ptr<Communicator> make_group(Communicator& host, const char* name, Device& device,
                                         const Api& api) {
  return std::make_unique<NcclGroup>(host, name, std::make_shared<Session>(api, device, Watch{}));
}

}  // namespace bevatron::nccl
