#include "params/param_store.h"

#include <utility>

#include "base/numbers.h"

namespace bevatron {

Param& ParamStore::declare(ParamSpec spec) {
  Param& param = params_.emplace_back(std::move(spec), layout_.tp_rank, layout_.tp_size);
  // A tied weight has a bucket to itself. Both ends of the pipeline then shard it alike and sum
  // its gradient in the same order, which keeps the two copies bit-equal.
  const bool tied = param.spec().tie != Tie::none;
  if (tied || !bucket_open_) {
    buckets_.push_back({.backend = &backend_, .first_param = params_.size() - 1});
    bucket_used_ = 0;
  }
  Bucket& bucket = buckets_.back();
  bucket.params.push_back(&param);
  param.bucket_ = &bucket;
  param.offset_ = bucket_used_;
  bucket_used_ += round_up(param.reserved_rows() * param.shape().cols, kAlignedElements);
  bucket.size = round_up(bucket_used_, kAlignedElements * layout_.dp_size);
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
}

int64_t ParamStore::element_count() const {
  int64_t count = 0;
  for (const Bucket& bucket : buckets_) count += bucket.size;
  return count;
}

}  // namespace bevatron
