#include "params/param_store.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/numbers.h"

namespace bevatron {

std::pair<int, int> ParamStore::place_in(Group purpose) const {
  const RankGroup group = group_of(layout_.mesh, purpose, layout_.rank);
  return {group.index_of(layout_.rank), group.size};
}

Param& ParamStore::declare(ParamSpec spec) {
  if (layout_.freezes && layout_.freezes(spec.segments.front().name)) spec.frozen = true;
  spec.frozen |= spec.is_buffer;
  auto [tp_rank, tp_size] = place_in(Group::tensor);
  if (spec.of_experts) {
    require(layout_.mesh.experts || layout_.mesh.world_size() == 1, "experts need their grid");
    tp_size = layout_.mesh.experts.value_or(ExpertGrid()).tp;
    tp_rank = layout_.rank % tp_size;
  }
  Param& param = params_.emplace_back(std::move(spec), tp_rank, tp_size);
  if (param.frozen()) return param;
  // A tied weight has a bucket to itself. Both ends of the pipeline then shard it alike and sum
  // its gradient in the same order, which keeps the two copies bit-equal.
  const bool tied = param.spec().tie != Tie::none;
  const ParamGroups groups = param.spec().groups();
  if (tied || !bucket_open_ || buckets_.back().groups != groups) {
    buckets_.push_back({.backend = &backend_, .first_param = params_.size() - 1, .groups = groups});
    bucket_used_ = 0;
  }
  Bucket& bucket = buckets_.back();
  bucket.params.push_back(&param);
  param.bucket_ = &bucket;
  param.offset_ = bucket_used_;
  bucket_used_ += round_up(param.reserved_rows_ * param.reserved_cols_, kAlignedElements);
  bucket.size = round_up(bucket_used_, kAlignedElements * place_in(groups.shards).second);
  bucket_open_ = !tied && bucket_used_ < layout_.bucket_elements;
  return param;
}

void ParamStore::allocate() {
  for (Bucket& bucket : buckets_) {
    bucket.weights = backend_.empty(layout_.dtype, {bucket.size});
    for (Param* param : bucket.params) {
      param->value_ =
          bucket.weights.slice_rows(param->offset_, param->shape_.count()).reshape(param->shape_);
    }
  }
  for (Param& param : params_) {
    if (!param.frozen()) continue;
    param.value_ =
        backend_.empty(param.spec().is_buffer ? DType::f32 : layout_.dtype, param.shape_);
  }
}

int64_t ParamStore::element_count() const {
  int64_t count = 0;
  for (const Bucket& bucket : buckets_) count += bucket.size;
  return count;
}

int64_t ParamStore::frozen_element_count() const {
  int64_t count = 0;
  for (const Param& param : params_) count += param.frozen() ? param.shape().count() : 0;
  return count;
}

std::vector<TensorPiece> ParamStore::frozen_pieces() const {
  std::vector<TensorPiece> pieces;
  for (const Param& param : params_) {
    if (param.frozen()) std::ranges::move(param.pieces(param.value()), std::back_inserter(pieces));
  }
  return pieces;
}

std::vector<TensorPiece> ParamStore::frozen_share() const {
  std::vector<TensorPiece> pieces;
  for (const Param& param : params_) {
    if (!param.frozen() || param.is_replica()) continue;
    const auto [rank, ranks] = place_in(param.spec().groups().gradients);
    const IndexRange rows = deal_units(param.shape().rows, 1, rank, ranks);
    std::ranges::move(param.pieces(param.value().slice_rows(rows.first, rows.count),
                                   rows.first * param.shape().cols),
                      std::back_inserter(pieces));
  }
  return pieces;
}

void ParamStore::initialize_frozen(uint64_t seed) {
  for (const Param& param : params_) {
    if (param.frozen()) initialize(backend_, param.spec(), param.pieces(param.value()), seed);
  }
}

}  // namespace bevatron
