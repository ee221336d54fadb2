#pragma once

#include <array>

#include "backend/cpu/blocks.h"

namespace bevatron::cpu {

/// Rows that will be needed soon. Products draw them into the cache a few lines at a time, since a
/// burst of requests would wait for memory as the loads themselves do.
class UpcomingRows {
 public:
  /// What is added last is fetched first. Nothing is added while too much is waiting.
  void add(const Tensor& tensor, int64_t row, int64_t col, Shape shape) {
    if (shape.rows <= 0 || count_ == std::ssize(regions_)) return;
    const int64_t element = size_of(tensor.dtype());
    regions_[count_++] = {tensor.address(row, col), tensor.row_stride() * element,
                          shape.cols * element, shape.rows};
  }

  void fetch(int64_t lines) {
    while (count_ > 0 && lines > 0) {
      Region& region = regions_[count_ - 1];
      const auto skew = static_cast<int64_t>(reinterpret_cast<uintptr_t>(region.row) % kLineBytes);
      for (; lines > 0 && region.done < skew + region.bytes; --lines, region.done += kLineBytes)
        __builtin_prefetch(region.row + region.done, 0, 2);
      if (region.done < skew + region.bytes) return;
      region.row += region.stride;
      region.done = 0;
      if (--region.rows == 0) --count_;
    }
  }

 private:
  struct Region {
    const std::byte* row;
    int64_t stride, bytes, rows;
    int64_t done;  ///< Of the present row.
  };

  std::array<Region, 8> regions_;
  int64_t count_ = 0;
};

}  // namespace bevatron::cpu
