#pragma once

#include <array>
#include <compare>
#include <memory>
#include <string>

#include "tensor/dtype.h"

// The seam between the backend and cuDNN, which keeps cuDNN's large headers in one file.

namespace bevatron::cuda {

enum class Mask {
  none,
  causal,           ///< Each segment has as many queries as keys.
  causal_from_end,  ///< Its last query sees its last key.
};

/// Everything that a plan is compiled for. Each tensor is [batch, heads, tokens, head_size], with a
/// token's heads side by side; a gradient is laid out like its tensor.
struct AttentionShape {
  DType dtype = DType::bf16;
  int64_t batch = 0;
  int64_t heads = 0;
  int64_t groups = 0;
  int64_t head_size = 0;
  int64_t queries = 0;  ///< Of each segment, or at most so many if `ragged`.
  int64_t keys = 0;
  int64_t query_stride = 0;  ///< Elements from one token to the next.
  int64_t key_stride = 0;
  int64_t value_stride = 0;
  int64_t out_stride = 0;
  Mask mask = Mask::none;
  int64_t window = 0;  ///< As in Attention, under either causal mask.
  float scale = 1;
  /// Our own kernels add the sinks. But the backward pass then reads statistics that its forward
  /// pass did not write, which takes a probe of its own.
  bool sinks = false;
  float dropout = 0;
  bool deterministic = false;
  /// Whether tables give each segment's place and length.
  bool ragged = false;
  /// If not 0, bounds on all segments together. The softmax statistics are then [tokens, heads] and
  /// the workspace is sized by these; otherwise both have room for `queries` in every segment.
  int64_t total_queries = 0;
  int64_t total_keys = 0;

  bool packed() const { return total_queries > 0; }
  auto operator<=>(const AttentionShape&) const = default;
};

enum AttentionOperand : int {
  operand_query,
  operand_key,
  operand_value,
  operand_out,
  operand_stats,  ///< fp32: the softmax's log denominators.
  operand_out_grad,
  operand_query_grad,
  operand_key_grad,
  operand_value_grad,
  operand_query_lengths,  ///< int32 [batch]
  operand_key_lengths,
  operand_query_offsets,  ///< int64 [batch + 1], in elements; in the order of the tensors above.
  operand_key_offsets,
  operand_value_offsets,
  operand_out_offsets,
  operand_stats_offsets,
  operand_seed,  ///< int64 [1]
  operand_seed_offset,
  operand_count
};

/// Device addresses on 16 bytes; null for those that the shape and the pass do not use.
using AttentionOperands = std::array<void*, operand_count>;

class AttentionPass {
 public:
  virtual ~AttentionPass() = default;

  virtual int64_t workspace_bytes() const = 0;
  /// Queues it on the compute stream.
  virtual void run(const AttentionOperands& operands, void* workspace) = 0;
};

struct AttentionPlan {
  std::unique_ptr<AttentionPass> forward;
  std::unique_ptr<AttentionPass> backward;
};

class AttentionLibrary {
 public:
  virtual ~AttentionLibrary() = default;

  virtual std::string description() const = 0;
  /// May take seconds. Throws an Error with the library's reason if it has no kernels for `shape`.
  virtual AttentionPlan plan(const AttentionShape& shape) = 0;
};

/// cuDNN on the current GPU and on this stream. Throws if it is not installed.
std::unique_ptr<AttentionLibrary> open_cudnn(void* stream);

/// cuDNN with no GPU, whose plans cannot run, for one described in cuDNN's own JSON.
std::unique_ptr<AttentionLibrary> open_cudnn_without_gpu(const std::string& properties);

}  // namespace bevatron::cuda
