#include "backend/arena.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "backend/reference_backend.h"
#include "support/messages.h"

namespace bevatron {
namespace {

std::shared_ptr<std::byte> heap_region(int64_t bytes) {
  return {new std::byte[bytes], std::default_delete<std::byte[]>()};
}

TEST(Arena, LiveTensorsNeverOverlapAndFreedOnesMerge) {
  constexpr int64_t kRegion = 1 << 20;
  Arena arena(heap_region, kRegion);
  std::mt19937 random(1);
  std::vector<Tensor> live(40);
  for (int round = 0; round < 3000; ++round) {
    const size_t slot = random() % live.size();
    if (live[slot]) {
      const auto values = live[slot].values<uint8_t>();
      ASSERT_EQ(std::count(values.begin(), values.end(), slot), std::ssize(values));
    }
    live[slot] = arena.allocate(DType::u8, {static_cast<int64_t>(random() % 9000)});
    std::fill_n(live[slot].data<uint8_t>(), live[slot].count(), slot);
  }
  live.clear();
  EXPECT_EQ(arena.use().in_use, 0);
  const Tensor whole = arena.allocate(DType::u8, {kRegion});
  EXPECT_EQ(arena.use().reserved, kRegion);
}

TEST(Arena, AViewKeepsItsStorage) {
  Arena arena(heap_region, 1024);
  Tensor view = arena.allocate(DType::f32, {64, 8}).slice_rows(1, 1);
  EXPECT_EQ(arena.use().in_use, 2048);
  view = {};
  EXPECT_EQ(arena.use().in_use, 0);
  EXPECT_EQ(arena.use().peak, 2048);
}

/// Regions from a device that has only so much.
struct ScarceMemory {
  std::shared_ptr<std::byte> take(int64_t bytes) {
    if (bytes > free) fail<OutOfMemory>("no room for {}", bytes);
    free -= bytes;
    return {new std::byte[bytes], [this, bytes](const std::byte* start) {
              delete[] start;
              free += bytes;
            }};
  }

  int64_t free;
};

TEST(Arena, UsesTheLastOfTheMemoryThoughItIsLessThanARegion) {
  ScarceMemory memory{4096 + 1024};
  Arena arena([&](int64_t bytes) { return memory.take(bytes); }, 4096);
  const Tensor most = arena.allocate(DType::u8, {4096});
  const Tensor rest = arena.allocate(DType::u8, {1024});
  EXPECT_EQ(memory.free, 0);
  EXPECT_EQ(test::error_of([&] { arena.allocate(DType::u8, {256}); }), "no room for 256");
}

TEST(Arena, TradesEmptyRegionsForALargerOne) {
  ScarceMemory memory{3 * 4096};
  Arena arena([&](int64_t bytes) { return memory.take(bytes); }, 4096);
  std::vector<Tensor> tensors(3);
  for (Tensor& tensor : tensors) tensor = arena.allocate(DType::u8, {3000});
  const Tensor kept = tensors[1];
  std::fill_n(kept.data<uint8_t>(), kept.count(), 7);
  tensors.clear();

  const Tensor large = arena.allocate(DType::u8, {8192});
  std::fill_n(large.data<uint8_t>(), large.count(), 9);
  EXPECT_EQ(arena.use().reserved, 3 * 4096);
  EXPECT_EQ(std::ranges::count(kept.values<uint8_t>(), 7), kept.count());
}

TEST(Arena, RefusedMemoryNamesTheSizeAndTheWayOut) {
  ReferenceBackend backend;
  EXPECT_TRUE(test::mentions(test::error_of([&] { backend.empty(DType::u8, {int64_t{1} << 60}); }),
                             {"out of memory", "1024.0 PiB", "--micro-batch-size"}));
}

}  // namespace
}  // namespace bevatron
