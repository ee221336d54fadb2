#include "backend/arena.h"

#include <algorithm>

#include "base/numbers.h"

namespace bevatron {

Tensor Arena::allocate(DType dtype, Shape shape) {
  const int64_t bytes = round_up(std::max<int64_t>(shape.count() * size_of(dtype), 1), kAlignment);
  if (gaps_by_size_.empty() || gaps_by_size_.rbegin()->first < bytes) make_room(bytes);
  const auto [gap_bytes, place] = *gaps_by_size_.lower_bound({bytes, {}});
  remove_gap(place, gap_bytes);
  if (gap_bytes > bytes) add_gap({place.first, place.second + bytes}, gap_bytes - bytes);
  use_.in_use += bytes;
  use_.peak = std::max(use_.peak, use_.in_use);

  std::byte* data = regions_.at(place.first).start.get() + place.second;
  std::shared_ptr<void> storage(data, [this, at = place, bytes](void*) { release(at, bytes); });
  return {std::move(storage), data, dtype, shape};
}

void Arena::make_room(int64_t bytes) {
  try {
    add_region(std::max(bytes, region_bytes_));
  } catch (const OutOfMemory&) {
    return_empty_regions();
    add_region(bytes);
  }
}

void Arena::add_region(int64_t bytes) {
  regions_.emplace(regions_taken_, Region{source_(bytes), bytes});
  use_.reserved += bytes;
  add_gap({regions_taken_++, 0}, bytes);
}

void Arena::return_empty_regions() {
  std::erase_if(regions_, [&](const auto& numbered) {
    const auto& [number, region] = numbered;
    if (!gaps_by_size_.contains({region.bytes, {number, 0}})) return false;
    remove_gap({number, 0}, region.bytes);
    use_.reserved -= region.bytes;
    return true;
  });
}

void Arena::release(Place place, int64_t bytes) {
  use_.in_use -= bytes;
  if (const auto next = gaps_by_place_.find({place.first, place.second + bytes});
      next != gaps_by_place_.end()) {
    bytes += next->second;
    remove_gap(next->first, next->second);
  }
  if (const auto after = gaps_by_place_.lower_bound(place); after != gaps_by_place_.begin()) {
    const auto [start, length] = *std::prev(after);
    if (Place{start.first, start.second + length} == place) {
      remove_gap(start, length);
      place = start;
      bytes += length;
    }
  }
  add_gap(place, bytes);
}

void Arena::add_gap(Place place, int64_t bytes) {
  gaps_by_place_.emplace(place, bytes);
  gaps_by_size_.emplace(bytes, place);
}

void Arena::remove_gap(Place place, int64_t bytes) {
  gaps_by_place_.erase(place);
  gaps_by_size_.erase({bytes, place});
}

}  // namespace bevatron
