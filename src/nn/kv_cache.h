#pragma once

#include <map>

#include "backend/backend.h"

namespace bevatron {

/// The keys and values of one sequence's tokens so far, for each attention layer.
class KvCache {
 public:
  KvCache(Backend& backend, int64_t capacity) : backend_(backend), capacity_(capacity) {}

  int64_t capacity() const { return capacity_; }
  int64_t length() const { return length_; }

  /// Stores the rows of a pass's tokens for `layer`, and returns those of all tokens.
  Tensor extend(const void* layer, const Tensor& rows) {
    Tensor& stored = layers_[layer];
    if (!stored) stored = backend_.empty(rows.dtype(), {capacity_, rows.cols()});
    backend_.run(Copy{rows, stored.slice_rows(length_, rows.rows())});
    return stored.slice_rows(0, length_ + rows.rows());
  }

  /// Call after each pass, with its number of tokens.
  void advance(int64_t tokens) { length_ += tokens; }
  void clear() { length_ = 0; }

 private:
  Backend& backend_;
  int64_t capacity_;
  int64_t length_ = 0;
  std::map<const void*, Tensor> layers_;
};

}  // namespace bevatron
