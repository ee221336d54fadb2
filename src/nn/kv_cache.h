#pragma once

#include <map>

#include "backend/backend.h"

namespace bevatron {

/// What the layers keep of one sequence's tokens so far: rows for each token, such as keys and
/// values, or a state of fixed size. An `owner` is any address that no other layer uses.
class KvCache {
 public:
  KvCache(Backend& backend, int64_t capacity) : backend_(backend), capacity_(capacity) {}

  int64_t capacity() const { return capacity_; }
  int64_t length() const { return length_; }

  /// Stores the rows of a pass's tokens, and returns those of all tokens.
  Tensor extend(const void* owner, const Tensor& rows) {
    Tensor& stored = rows_[owner];
    if (!stored) stored = backend_.empty(rows.dtype(), {capacity_, rows.cols()});
    backend_.run(Copy{rows, stored.slice_rows(length_, rows.rows())});
    return stored.slice_rows(0, length_ + rows.rows());
  }

  /// fp32 values that start as zeros, for the owner to update in place.
  Tensor state(const void* owner, Shape shape) {
    Tensor& stored = states_[owner];
    if (!stored) stored = backend_.zeros(DType::f32, shape);
    return stored;
  }

  /// Call after each pass, with its number of tokens.
  void advance(int64_t tokens) { length_ += tokens; }
  void clear() {
    length_ = 0;
    states_.clear();
  }

 private:
  Backend& backend_;
  int64_t capacity_;
  int64_t length_ = 0;
  std::map<const void*, Tensor> rows_;
  std::map<const void*, Tensor> states_;
};

}  // namespace bevatron
