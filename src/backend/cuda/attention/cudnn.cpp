// The only file that includes cuDNN's frontend, which is slow to compile.

#include <cudnn_frontend.h>

#include <unordered_map>

#include "backend/cuda/attention/library.h"
#include "base/error.h"

namespace bevatron::cuda {
namespace {

namespace fe = cudnn_frontend;
using Node = std::shared_ptr<fe::graph::Tensor_attributes>;
using Handle = std::shared_ptr<cudnnContext>;

/// Before it, the ragged backward pass on Hopper may read parts of its workspace that nothing has
/// written, and Ampere has no ragged kernels.
constexpr size_t kOldestVersion = 91800;

constexpr int64_t uid_of(int operand) { return operand + 1; }

void check(fe::error_t status) {
  if (status.is_good()) return;
  constexpr size_t kLongestReason = 300;
  const std::string& reason = status.get_message();
  fail("{}", reason.substr(0, std::min(reason.find('\n'), kLongestReason)));
}

/// The graph of one pass.
class GraphBuilder {
 public:
  GraphBuilder(const AttentionShape& shape, fe::graph::Graph& graph)
      : shape_(shape), graph_(graph) {
    graph
        .set_io_data_type(shape.dtype == DType::f16 ? fe::DataType_t::HALF
                                                    : fe::DataType_t::BFLOAT16)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
  }

  void add_forward() {
    auto options = common_options<fe::graph::SDPA_attributes>();
    options.set_generate_stats(true);
    const auto [out, stats] =
        graph_.sdpa(input(operand_query), input(operand_key), input(operand_value), options);
    output(out, operand_out, operand_out);
    output(stats, operand_stats, operand_stats);
  }

  void add_backward() {
    auto options = common_options<fe::graph::SDPA_backward_attributes>();
    options.set_deterministic_algorithm(shape_.deterministic);
    if (shape_.packed()) {
      options.set_max_total_seq_len_q(shape_.total_queries)
          .set_max_total_seq_len_kv(shape_.total_keys);
    }
    const auto [query_grad, key_grad, value_grad] = graph_.sdpa_backward(
        input(operand_query), input(operand_key), input(operand_value), input(operand_out),
        input(operand_out_grad, operand_out), input(operand_stats), options);
    output(query_grad, operand_query_grad, operand_query);
    output(key_grad, operand_key_grad, operand_key);
    output(value_grad, operand_value_grad, operand_value);
  }

 private:
  template <class Options>
  Options common_options() {
    Options options;
    options.set_attn_scale(shape_.scale);
    if (shape_.mask != Mask::none) {
      options.set_diagonal_band_right_bound(0).set_diagonal_alignment(
          shape_.mask == Mask::causal ? fe::DiagonalAlignment_t::TOP_LEFT
                                      : fe::DiagonalAlignment_t::BOTTOM_RIGHT);
    }
    if (shape_.window > 0) options.set_diagonal_band_left_bound(shape_.window);
    if (shape_.ragged) {
      options.set_padding_mask(true)
          .set_seq_len_q(list(operand_query_lengths, shape_.batch, fe::DataType_t::INT32))
          .set_seq_len_kv(list(operand_key_lengths, shape_.batch, fe::DataType_t::INT32));
    }
    if (shape_.dropout > 0) {
      options.set_dropout(shape_.dropout, list(operand_seed, 1, fe::DataType_t::INT64),
                          list(operand_seed_offset, 1, fe::DataType_t::INT64));
    }
    return options;
  }

  /// One node for each operand, however often it is asked for.
  Node list(int operand, int64_t count, fe::DataType_t type) {
    Node& node = lists_[operand];
    if (node == nullptr) {
      node = graph_.tensor(fe::graph::Tensor_attributes()
                               .set_uid(uid_of(operand))
                               .set_dim({count, 1, 1, 1})
                               .set_stride({1, 1, 1, 1})
                               .set_data_type(type));
    }
    return node;
  }

  /// Lays `node` out as the operand `like`: the query, key, value, output or statistics.
  void lay_out(fe::graph::Tensor_attributes& node, AttentionOperand like) {
    const AttentionShape& s = shape_;
    const bool is_stats = like == operand_stats;
    if (is_stats) {
      node.set_data_type(fe::DataType_t::FLOAT).set_dim({s.batch, s.heads, s.queries, 1});
      node.set_stride(
          {s.heads * s.queries, s.packed() ? 1 : s.queries, s.packed() ? s.heads : 1, 1});
    } else {
      const bool of_keys = like == operand_key || like == operand_value;
      const int64_t tokens = of_keys ? s.keys : s.queries;
      const int64_t stride =
          std::array{s.query_stride, s.key_stride, s.value_stride, s.out_stride}.at(like);
      node.set_dim({s.batch, of_keys ? s.groups : s.heads, tokens, s.head_size})
          .set_stride({tokens * stride, s.head_size, stride, 1});
    }
    if (is_stats ? s.packed() : s.ragged) {
      const int offsets = int{operand_query_offsets} + like;
      node.set_ragged_offset(list(offsets, s.batch + 1, fe::DataType_t::INT64));
    }
  }

  Node input(AttentionOperand operand) { return input(operand, operand); }
  Node input(AttentionOperand operand, AttentionOperand like) {
    Node node = graph_.tensor(fe::graph::Tensor_attributes().set_uid(uid_of(operand)));
    lay_out(*node, like);
    return node;
  }

  void output(const Node& node, AttentionOperand operand, AttentionOperand like) {
    lay_out(node->set_output(true).set_uid(uid_of(operand)), like);
  }

  const AttentionShape& shape_;
  fe::graph::Graph& graph_;
  std::array<Node, operand_count> lists_;
};

class CudnnPass final : public AttentionPass {
 public:
  CudnnPass(Handle handle, const std::shared_ptr<fe::DeviceProperties>& properties,
            const AttentionShape& shape, void (GraphBuilder::*add)())
      : handle_(std::move(handle)) {
    if (properties != nullptr) graph_.set_device_properties(properties);
    (GraphBuilder(shape, graph_).*add)();
    check(graph_.validate());
    check(graph_.build_operation_graph(handle_.get()));
    check(graph_.create_execution_plans({fe::HeurMode_t::A}));
    check(graph_.check_support());
    check(graph_.build_plans());
    check(graph_.get_workspace_size(workspace_bytes_));
  }

  int64_t workspace_bytes() const override { return workspace_bytes_; }

  void run(const AttentionOperands& operands, void* workspace) override {
    std::unordered_map<int64_t, void*> addresses;
    for (int operand = 0; operand < operand_count; ++operand) {
      if (operands[operand] != nullptr) addresses.emplace(uid_of(operand), operands[operand]);
    }
    fe::error_t status = graph_.execute(handle_.get(), addresses, workspace);
    if (status.is_bad()) fail("cuDNN failed to run attention: {}", status.get_message());
  }

 private:
  Handle handle_;
  fe::graph::Graph graph_;
  int64_t workspace_bytes_ = 0;
};

class Cudnn final : public AttentionLibrary {
 public:
  /// One of the two is null.
  Cudnn(Handle handle, std::shared_ptr<fe::DeviceProperties> properties)
      : handle_(std::move(handle)), properties_(std::move(properties)) {}

  std::string description() const override {
    return "cuDNN " + fe::detail::get_backend_version_string();
  }

  AttentionPlan plan(const AttentionShape& shape) override {
    try {
      return {
          std::make_unique<CudnnPass>(handle_, properties_, shape, &GraphBuilder::add_forward),
          std::make_unique<CudnnPass>(handle_, properties_, shape, &GraphBuilder::add_backward)};
    } catch (const fe::cudnnException& error) {
      fail("{}", error.what());
    }
  }

 private:
  Handle handle_;
  std::shared_ptr<fe::DeviceProperties> properties_;
};

void check_version() {
  if (cudnnGetVersion() >= kOldestVersion) return;
  fail("cuDNN {} is older than 9.18; put a newer one on LD_LIBRARY_PATH",
       fe::detail::get_backend_version_string());
}

}  // namespace

std::unique_ptr<AttentionLibrary> open_cudnn(void* stream) {
  check_version();
  const auto check_start = [](cudnnStatus_t status) {
    if (status != CUDNN_STATUS_SUCCESS)
      fail("cuDNN does not start: {}", cudnnGetErrorString(status));
  };
  cudnnHandle_t created = nullptr;
  check_start(cudnnCreate(&created));
  Handle handle(created, cudnnDestroy);
  check_start(cudnnSetStream(created, static_cast<cudaStream_t>(stream)));
  return std::make_unique<Cudnn>(std::move(handle), nullptr);
}

std::unique_ptr<AttentionLibrary> open_cudnn_without_gpu(const std::string& properties) {
  check_version();
  auto described = std::make_shared<fe::DeviceProperties>();
  check(described->deserialize({properties.begin(), properties.end()}));
  return std::make_unique<Cudnn>(nullptr, std::move(described));
}

}  // namespace bevatron::cuda
