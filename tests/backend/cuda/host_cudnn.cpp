// cuDNN's attention as NVIDIA documents it, from nothing but the shape, the addresses and the
// tables.

#include <gtest/gtest.h>

#include <numeric>

#include "backend/cpu/cpu_backend.h"
#include "backend/cuda/host_gpu.h"
#include "tensor/host.h"

namespace bevatron::cuda {
namespace {

using Fault = HostMachine::Fault;

/// One place of the batch.
struct Sequence {
  template <class T>
  T entry(int table, int64_t offset = 0) const {
    return static_cast<const T*>(operands[table])[index + offset];
  }

  int64_t length(bool of_keys) const {
    const int64_t most = of_keys ? shape.keys : shape.queries;
    if (!shape.ragged) return most;
    const auto found = entry<int32_t>(of_keys ? operand_key_lengths : operand_query_lengths);
    EXPECT_LE(found, most);
    return found;
  }

  Tensor matrix(AttentionOperand operand, AttentionOperand like) const {
    const bool of_keys = like == operand_key || like == operand_value;
    const int64_t stride = std::array{shape.query_stride, shape.key_stride, shape.value_stride,
                                      shape.out_stride}[like];
    const int64_t rows = length(of_keys);
    int64_t start = index * rows * stride;
    if (shape.ragged) {
      const int table = int{operand_query_offsets} + like;
      start = entry<int64_t>(table);
      EXPECT_EQ(entry<int64_t>(table, 1), start + rows * stride);
      const int64_t total = of_keys ? shape.total_keys : shape.total_queries;
      EXPECT_TRUE(!shape.packed() || start / stride + rows <= total);
    }
    EXPECT_EQ(stride % 8, 0);
    return Tensor(nullptr, static_cast<uint16_t*>(operands[operand]) + start, shape.dtype,
                  {rows, stride})
        .slice_cols(0, (of_keys ? shape.groups : shape.heads) * shape.head_size);
  }

  float& stat(int64_t head, int64_t query) const {
    auto* stats = static_cast<float*>(operands[operand_stats]);
    if (shape.packed()) {
      return stats[entry<int64_t>(operand_stats_offsets) + query * shape.heads + head];
    }
    return stats[(index * shape.heads + head) * shape.queries + query];
  }

  const AttentionShape& shape;
  const AttentionOperands& operands;
  int64_t index;
};

constexpr int64_t kWorkspaceBytes = 100;

/// What a pass does on the GPU.
class PassKernel {
 public:
  PassKernel(HostMachine& machine, const AttentionShape& shape, bool backward)
      : machine_(machine), shape_(shape), backward_(backward) {}

  void run(const AttentionOperands& operands, void* workspace) {
    ++machine_.fused_calls;
    std::fill_n(static_cast<char*>(workspace), kWorkspaceBytes, 1);
    for (int64_t index = 0; index < shape_.batch; ++index) {
      const Sequence sequence{shape_, operands, index};
      if (sequence.length(false) > 0) run_one(sequence);
    }
  }

 private:
  Dropout dropout_of(const Sequence& sequence, std::vector<int64_t>& token_keys) const {
    if (shape_.dropout == 0) return {};
    token_keys.resize(sequence.length(false));
    std::iota(token_keys.begin(), token_keys.end(), sequence.index * shape_.queries);
    const bool astray = backward_ && machine_.fault == Fault::cudnn_drops_others_backward;
    const RandomKey key{*static_cast<const uint64_t*>(sequence.operands[operand_seed])};
    const int64_t offset = *static_cast<const int64_t*>(sequence.operands[operand_seed_offset]);
    return {shape_.dropout, key.with(offset + (astray ? 1 : 0)),
            Tensor::borrow(std::span(token_keys))};
  }

  void run_one(const Sequence& s) {
    const auto matrix = [&](AttentionOperand operand) { return s.matrix(operand, operand); };
    const std::array<int32_t, 2> queries{0, static_cast<int32_t>(s.length(false))};
    const std::array<int32_t, 2> keys{0, static_cast<int32_t>(s.length(true))};
    EXPECT_TRUE(shape_.mask != Mask::causal || queries == keys);
    std::vector<int64_t> token_keys;
    const Attention op{
        .query = matrix(operand_query),
        .key = matrix(operand_key),
        .value = matrix(operand_value),
        .query_offsets = Tensor::borrow(std::span<const int32_t>(queries)),
        .key_offsets = Tensor::borrow(std::span<const int32_t>(keys)),
        .head_size = shape_.head_size,
        .causal = shape_.mask != Mask::none && machine_.fault != Fault::cudnn_ignores_mask,
        .dropout = dropout_of(s, token_keys),
        .out = matrix(operand_out),
        .log_sum = Tensor::on_host(DType::f32, {shape_.heads, queries[1]}),
        .window = machine_.fault == Fault::cudnn_ignores_window ? 0 : shape_.window,
        .scale = machine_.fault == Fault::cudnn_ignores_scale
                     ? std::nullopt
                     : std::optional<double>(shape_.scale)};
    if (!backward_) cpu_.run(op);
    for (int64_t head = 0; head < shape_.heads; ++head) {
      for (int64_t query = 0; query < queries[1]; ++query) {
        float& ours = op.log_sum.data<float>(head)[query];
        (backward_ ? ours : s.stat(head, query)) = backward_ ? s.stat(head, query) : ours;
      }
    }
    if (!backward_) return;
    const AttentionGrads grads{
        s.matrix(operand_out_grad, operand_out), s.matrix(operand_query_grad, operand_query),
        s.matrix(operand_key_grad, operand_key), s.matrix(operand_value_grad, operand_value)};
    cpu_.run(AttentionBackward{op, grads});
    if (machine_.fault == Fault::cudnn_makes_one_nan) set_element(grads.key, keys[1] - 1, 0, NAN);
  }

  HostMachine& machine_;
  AttentionShape shape_;
  bool backward_;
  cpu::CpuBackend cpu_{1};
};

class HostPass final : public AttentionPass {
 public:
  HostPass(HostMachine& machine, void* stream, const AttentionShape& shape, bool backward)
      : machine_(machine),
        stream_(stream),
        kernel_(std::make_shared<PassKernel>(machine, shape, backward)) {}

  int64_t workspace_bytes() const override { return kWorkspaceBytes; }

  void run(const AttentionOperands& operands, void* workspace) override {
    std::vector<HostMachine::Operand> starts{{workspace, kWorkspaceBytes}};
    for (const void* address : operands) {
      EXPECT_EQ(reinterpret_cast<uintptr_t>(address) % 16, 0);
      starts.emplace_back(address, 1);
    }
    machine_.queue("cudnnBackendExecute", stream_, starts,
                   [kernel = kernel_, operands, workspace] { kernel->run(operands, workspace); });
  }

 private:
  HostMachine& machine_;
  void* stream_;
  std::shared_ptr<PassKernel> kernel_;
};

class HostCudnn final : public AttentionLibrary {
 public:
  HostCudnn(HostMachine& machine, void* stream) : machine_(machine), stream_(stream) {}

  std::string description() const override { return "the stand-in"; }

  AttentionPlan plan(const AttentionShape& shape) override {
    machine_.plans.push_back(shape);
    if (machine_.fault == Fault::cudnn_refuses) fail("no engine");
    return {std::make_unique<HostPass>(machine_, stream_, shape, false),
            std::make_unique<HostPass>(machine_, stream_, shape, true)};
  }

 private:
  HostMachine& machine_;
  void* stream_;
};

}  // namespace

std::unique_ptr<AttentionLibrary> host_cudnn(HostMachine& machine, void* stream) {
  return std::make_unique<HostCudnn>(machine, stream);
}

}  // namespace bevatron::cuda
