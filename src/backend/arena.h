#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <utility>

#include "backend/backend.h"

namespace bevatron {

/// A request for memory that was refused, where a smaller one may yet succeed.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

/// Hands out tensors from a few large regions, best fit first, and merges what comes back. It keeps
/// its regions until memory runs short, so once a step has run, the same step asks for nothing.
class Arena {
 public:
  /// Gives a region of that many bytes, aligned to kAlignment, or throws OutOfMemory.
  using RegionSource = std::function<std::shared_ptr<std::byte>(int64_t bytes)>;

  static constexpr int64_t kAlignment = 256;

  Arena(RegionSource source, int64_t region_bytes)
      : source_(std::move(source)), region_bytes_(region_bytes) {}
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  Tensor allocate(DType dtype, Shape shape);
  /// Gives the regions that hold no tensor back to their source.
  void return_empty_regions();
  const MemoryUse& use() const { return use_; }

 private:
  /// A region's number and an offset in it. Unlike addresses, these order the same in every run.
  using Place = std::pair<size_t, int64_t>;

  struct Region {
    std::shared_ptr<std::byte> start;
    int64_t bytes;
  };

  void make_room(int64_t bytes);
  void add_region(int64_t bytes);
  void release(Place place, int64_t bytes);
  void add_gap(Place place, int64_t bytes);
  void remove_gap(Place place, int64_t bytes);

  RegionSource source_;
  int64_t region_bytes_;
  std::map<size_t, Region> regions_;
  size_t regions_taken_ = 0;
  std::map<Place, int64_t> gaps_by_place_;
  std::set<std::pair<int64_t, Place>> gaps_by_size_;
  MemoryUse use_;
};

}  // namespace bevatron
