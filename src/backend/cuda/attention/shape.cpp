#include "backend/cuda/attention/shape.h"

#include <algorithm>
#include <bit>

#include "backend/cuda/kernels/view.h"

namespace bevatron::cuda {
namespace {

/// The tokens of a tile of cuDNN's kernels.
constexpr int64_t kTile = 128;
/// Where the workspace has room for the longest segment in every place, the tokens of one call.
constexpr int64_t kPaddedTokens = 16384;
constexpr int64_t kSmallestPackedBatch = 32;

int64_t bucket_of(int64_t count, int64_t smallest) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(std::max(count, smallest))));
}

/// An operand that has another stride is copied.
int64_t stride_of(const Tensor& tensor) {
  return has_aligned_rows(tensor) ? tensor.row_stride() : tensor.cols();
}

/// 0 where it hides nothing.
int64_t window_of(const Attention& op, std::span<const Segment> segments) {
  return op.window < std::ranges::max(segments, {}, &Segment::keys).keys ? op.window : 0;
}

Mask mask_of(const Attention& op, std::span<const Segment> segments) {
  const auto single = [](const Segment& segment) { return segment.queries <= 1; };
  const auto square = [](const Segment& segment) { return segment.queries == segment.keys; };
  if (!op.causal) return Mask::none;
  if (std::ranges::all_of(segments, square)) return Mask::causal;
  const bool sees_all = std::ranges::all_of(segments, single) && window_of(op, segments) == 0;
  return sees_all ? Mask::none : Mask::causal_from_end;
}

bool is_dense(std::span<const Segment> segments) {
  const Segment& first = segments.front();
  return first.first_query == 0 && first.first_key == 0 && first.queries > 0 &&
         first.queries % kTile == 0 && first.keys % kTile == 0 &&
         std::ranges::all_of(segments, [&](const Segment& segment) {
           return segment.queries == first.queries && segment.keys == first.keys;
         });
}

}  // namespace

AttentionShape fused_shape(const Attention& op, std::span<const Segment> segments, int capability,
                           bool deterministic) {
  AttentionShape shape{.dtype = op.query.dtype(),
                       .batch = std::ssize(segments),
                       .heads = op.heads(),
                       .groups = op.groups(),
                       .head_size = op.head_size,
                       .queries = std::ranges::max(segments, {}, &Segment::queries).queries,
                       .keys = std::ranges::max(segments, {}, &Segment::keys).keys,
                       .query_stride = stride_of(op.query),
                       .key_stride = stride_of(op.key),
                       .value_stride = stride_of(op.value),
                       .out_stride = op.query.cols(),
                       .mask = mask_of(op, segments),
                       .window = window_of(op, segments),
                       .scale = static_cast<float>(op.score_scale()),
                       .sinks = static_cast<bool>(op.sinks),
                       .dropout = static_cast<float>(op.dropout.rate),
                       .deterministic = deterministic,
                       .ragged = !is_dense(segments)};
  if (!shape.ragged) return shape;

  shape.queries = bucket_of(shape.queries, kTile);
  shape.keys = bucket_of(shape.keys, kTile);
  // The workspace repeats a key's whole stride for each head of its group.
  if (shape.groups < shape.heads) shape.key_stride = shape.value_stride = op.key.cols();
  // Elsewhere cuDNN ignores the totals, and sizes its workspace by the longest segment.
  const int generation = capability / 10;
  if ((generation == 9 || generation == 10) && op.head_size % 16 == 0 && !deterministic) {
    shape.batch = bucket_of(shape.batch, kSmallestPackedBatch);
    shape.total_queries = bucket_of(op.query.rows(), kTile);
    shape.total_keys = bucket_of(op.key.rows(), kTile);
  } else {
    const int64_t most = std::max<int64_t>(kPaddedTokens / std::max(shape.queries, shape.keys), 1);
    shape.batch = std::min(bucket_of(shape.batch, 1), most);
  }
  return shape;
}

std::string describe(const AttentionShape& shape) {
  return fmt::format("{} heads of {} in {}, {}{} queries and {} keys{}{}{}", shape.heads,
                     shape.head_size, name_of(shape.dtype), shape.ragged ? "up to " : "",
                     shape.queries, shape.keys, shape.mask == Mask::none ? "" : ", causal",
                     shape.window > 0 ? fmt::format(", in a window of {}", shape.window) : "",
                     shape.dropout > 0 ? ", with dropout" : "");
}

}  // namespace bevatron::cuda
