#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "comm/mesh.h"
#include "tensor/piece.h"

namespace bevatron {

/// How tensor parallelism divides a parameter.
enum class Split { none, rows, cols };

/// A weight that both ends of a pipeline hold; the copy is neither counted nor saved.
enum class Tie { none, original, copy };

/// What an optimizer may treat apart. A vector is never taken for a matrix.
enum class ParamRole {
  matrix,
  projections,  ///< Attention's, whose segments may each count as a matrix.
  vocabulary,   ///< The word embedding and the output matrix.
  many_axes,    ///< What Megatron holds with more than two axes: convolutions, and class tokens.
};

/// One logical tensor within a parameter.
struct Segment {
  std::string name;
  int64_t rows = 0;
};

/// Normal values if the deviation is positive, uniform ones if `low` is below `high`, otherwise the
/// constant.
struct Init {
  double deviation = 0;
  float constant = 0;
  double low = 0;
  double high = 0;
  bool logarithm = false;  ///< Of those uniform values.
};

/// The ranks that hold the same elements of a parameter.
struct ParamGroups {
  Group gradients = Group::gradients;
  Group shards = Group::shards;        ///< Some of those, which divide a bucket.
  Group copies = Group::shard_copies;  ///< Some of those, which hold the same shard.

  bool operator==(const ParamGroups&) const = default;
};

/// All there is to know about a parameter. It drives allocation, initialisation, the optimizer and
/// checkpoints, so a layer describes its parameters once.
struct ParamSpec {
  /// Stacked by rows so that one product serves them all. A row split divides each separately.
  std::vector<Segment> segments;
  int64_t cols = 1;  ///< One for a vector.
  Init init;
  Split split = Split::none;
  /// A rank's share of a lone segment is a multiple of this, so the last ranks may get fewer rows
  /// or none. They reserve the same memory, but padding rows take part in nothing.
  int64_t row_multiple = 1;
  /// Each tensor-parallel rank sees only its own tokens, so the gradient is summed over them.
  bool partial_gradient = false;
  Tie tie = Tie::none;
  /// If positive, the split deals out whole units of this many rows or columns as evenly as it can,
  /// the first ranks taking one more: 25 heads go over 8 ranks with no padding heads.
  int64_t unit = 0;
  /// It has no gradient and no optimizer state, and so no fp32 copy.
  bool frozen = false;
  /// A frozen parameter that stays in fp32, and that its layer changes by a rule of its own.
  bool is_buffer = false;
  /// It belongs to this rank's experts, so the experts' grid splits and copies it.
  bool of_experts = false;
  ParamRole role = ParamRole::matrix;
  int64_t matrices = 1;  ///< Equal runs of its segments that are stacked, such as experts.
  bool nf4 = false;      ///< A frozen matrix that is held in four bits.
  bool decays_as_vector = false;

  /// Whether it has weight decay, as all matrices do.
  bool decays() const { return cols > 1 || decays_as_vector; }
  ParamGroups groups() const {
    return of_experts
               ? ParamGroups{Group::expert_copies, Group::expert_shards, Group::expert_shard_copies}
               : ParamGroups();
  }
};

/// Consecutive rows, columns or elements.
struct IndexRange {
  int64_t first = 0;
  int64_t count = 0;
};

/// The count is not positive if they have nothing in common.
inline IndexRange overlap(IndexRange a, IndexRange b) {
  const int64_t first = std::max(a.first, b.first);
  return {first, std::min(a.first + a.count, b.first + b.count) - first};
}

/// What one of `ranks` gets of `count` things when they are dealt out as ParamSpec::unit says.
IndexRange deal_units(int64_t count, int64_t unit, int rank, int ranks);

struct Bucket;

/// Fills a piece in host memory.
using ReadPiece = std::function<void(const TensorPiece&)>;

/// This rank's shard of a parameter. It lives in a ParamStore.
class Param {
 public:
  Param(ParamSpec spec, int tp_rank, int tp_size);

  const ParamSpec& spec() const { return spec_; }
  const std::string& name() const { return spec_.segments.front().name; }
  /// Without padding.
  Shape shape() const { return shape_; }
  /// The logical row at which the shard of the first segment starts.
  int64_t first_row() const { return shards_.front().first; }
  int64_t first_col() const { return first_col_; }
  /// That of value(), which for NF4 is bytes.
  Shape stored_shape() const;
  /// The rows of the largest shard of any rank.
  int64_t reserved_rows() const { return reserved_rows_; }
  /// Where the shard starts in its bucket.
  int64_t offset() const { return offset_; }

  /// Where its segments end, in elements of the shard.
  std::vector<int64_t> segment_ends() const;

  /// Sharded weights exist only while their part of the model runs, so a backward node asks again
  /// rather than keep the forward pass's.
  const Tensor& value() const {
    require(value_ || shape_.count() == 0, "a weight is used outside of its part of the model");
    return value_;
  }
  /// Rows of a matrix, for a product. Those in NF4 are widened to `dtype`, anew at each call.
  Tensor matrix(DType dtype, IndexRange rows) const;
  /// For a small weight that a backward node does keep: it never holds its whole bucket alive.
  Tensor lasting_value() const;
  bool frozen() const { return spec_.frozen; }
  /// Whether a rank of another stage or tensor-parallel place answers for the same values.
  bool is_replica() const { return is_replica_; }
  /// For an op that writes the whole gradient. A step's first sink overwrites, so gradients need
  /// no pass of zeroing. That of a frozen parameter has no tensor.
  GradientSink gradient();
  /// For an op that adds to parts of it.
  Tensor gradient_to_add_to();

  /// Names the places in the logical tensors of `values`, which stands for this shard's elements
  /// from `first` on: weights, gradients or optimizer state.
  std::vector<TensorPiece> pieces(const Tensor& values, int64_t first = 0) const;

 private:
  friend class ParamStore;
  friend struct Bucket;

  int64_t reserved_elements() const;
  /// Reads those rows of the shard, and stores them as NF4 in host memory.
  void pack_rows(IndexRange rows, const ReadPiece& read, const Tensor& packed) const;

  ParamSpec spec_;
  std::vector<IndexRange> shards_;  ///< The rows of each segment.
  Shape shape_;
  bool is_replica_;
  int64_t first_col_ = 0;
  int64_t reserved_rows_ = 0;
  int64_t reserved_cols_ = 0;

  Bucket* bucket_ = nullptr;
  int64_t offset_ = 0;
  Tensor value_;
  bool has_gradient_ = false;
};

/// Parameters, and the data-parallel shards of a bucket, start at multiples of this.
inline constexpr int64_t kAlignedElements = 64;

/// Elements of a bucket that all belong to one parameter.
struct ParamRun {
  const Param* param;
  int64_t first, count;
};

/// Neighbouring parameters in one flat buffer: the unit of gradient reduction and of sharding.
/// Its size is the same on all ranks of a pipeline stage.
struct Bucket {
  Backend* backend = nullptr;
  std::vector<Param*> params;
  size_t first_param = 0;  ///< Its number in the store.
  int64_t size = 0;        ///< Elements; a multiple of the size of its gradients' group.
  int64_t used = 0;        ///< Elements before the padding at its end.
  ParamGroups groups;      ///< Those of all its parameters.
  IndexRange kept;         ///< The elements that stay on this rank: all, or its shard.
  Tensor shard;            ///< Their values.
  Tensor weights;          ///< All values; absent while a sharded bucket is not in use.
  bool stale = false;      ///< Other ranks have updated their shards of `weights`.
  Tensor grads;            ///< fp32, allocated on first use.

  bool is_sharded() const { return kept.count < size; }
  /// Whether its parameters are in NF4, and its elements bytes.
  bool is_packed() const { return params.front()->spec().nf4; }
  /// Some of the kept values.
  Tensor kept_values(int64_t first, int64_t count) const {
    return shard.slice_rows(first - kept.first, count);
  }
  /// Points the parameters into `whole`, which may be absent.
  void set_weights(const Tensor& whole);
  void allocate_gradients();
  /// What lies in that range of elements, padding apart.
  std::vector<ParamRun> runs_within(int64_t first, int64_t count) const;
  /// Zeroes the gradients that nothing has written, and makes the next write to any a fresh start.
  void close_gradients();
};

/// Gives the pieces their initial values, which depend on the seed and the names alone.
void initialize(Backend& backend, const ParamSpec& spec, const std::vector<TensorPiece>& pieces,
                uint64_t seed);

}  // namespace bevatron
