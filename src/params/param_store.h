#pragma once

#include <deque>
#include <functional>
#include <string_view>

#include "params/param.h"

namespace bevatron {

struct StoreLayout {
  DType dtype = DType::f32;
  MeshShape mesh;
  int rank = 0;  ///< In the world.
  int64_t bucket_elements = int64_t{1} << 22;
  /// Optional: freezes the parameters whose names it accepts.
  std::function<bool(std::string_view name)> freezes;
};

/// One rank's parameters. Layers declare them in the order of the forward pass, so the backward
/// pass completes the buckets from last to first. Nothing takes memory before allocate().
class ParamStore {
 public:
  ParamStore(Backend& backend, StoreLayout layout)
      : backend_(backend), layout_(std::move(layout)) {}
  ParamStore(const ParamStore&) = delete;
  ParamStore& operator=(const ParamStore&) = delete;

  Param& declare(ParamSpec spec);
  /// The next parameter starts a new bucket.
  void end_bucket() { bucket_open_ = false; }

  /// Makes room for the weights, whose values are then up to the caller.
  void allocate();

  DType dtype() const { return layout_.dtype; }
  const std::deque<Param>& params() const { return params_; }
  /// Frozen parameters are in none, so neither reductions nor the optimizer meet them.
  std::deque<Bucket>& buckets() { return buckets_; }
  const std::deque<Bucket>& buckets() const { return buckets_; }
  /// This rank's place in a group, and the size of that.
  std::pair<int, int> place_in(Group purpose) const;
  /// In all buckets, padding included.
  int64_t element_count() const;

  int64_t frozen_element_count() const;
  /// This rank's frozen weights.
  std::vector<TensorPiece> frozen_pieces() const;
  /// A part of them: over all ranks, each frozen element of the model is in exactly one.
  std::vector<TensorPiece> frozen_share() const;
  void initialize_frozen(uint64_t seed);

 private:
  Backend& backend_;
  StoreLayout layout_;
  std::deque<Param> params_;
  std::deque<Bucket> buckets_;
  bool bucket_open_ = false;
  int64_t bucket_used_ = 0;
};

}  // namespace bevatron
