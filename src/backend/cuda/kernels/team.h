#pragma once

#include <array>
#include <bit>

#include "backend/cuda/kernels/chunk.h"

// A team works on one row. Its lanes all run the same body, and differ only inside these calls:
//
//   team.each(count, visit)                   visit(i) for each i, in no order
//   team.reduce(count, none, term, combine)   every lane gets the same combination of all term(i)
//   team.once(action)
//   team.hold(count, make)                    values[i] = make(i), in the registers of i's lane;
//                                             only where the extent is from lane_each(count)
//
// A lane may not read what the same kernel writes for another i.

namespace bevatron::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kLargestTeam = 512;
inline constexpr int kChunksPerLane = 4;

/// The lanes for a row of so many chunks: a few chunks each, in a power of two of warps. It
/// depends only on the shape, and so does the order of every sum.
constexpr int team_size(int64_t chunks) {
  int lanes = kWarp;
  while (lanes < kLargestTeam && kChunksPerLane * lanes < chunks) lanes *= 2;
  return lanes;
}

/// The chunks of an extent whose teams have a lane for each of `count`, at most kLargestTeam.
constexpr int64_t lane_each(int64_t count) { return kChunksPerLane * count; }

template <class Team, class Term>
BEVATRON_ANYWHERE auto team_sum(const Team& team, int64_t count, const Term& term) {
  using Sum = decltype(term(0));
  return team.reduce(count, Sum{}, term, [](const Sum& a, const Sum& b) { return a + b; });
}

template <class Team, class Term>
BEVATRON_ANYWHERE float team_max(const Team& team, int64_t count, const Term& term) {
  return team.reduce(count, -INFINITY, term, [](float a, float b) { return fmaxf(a, b); });
}

/// Two sums that are taken in one pass.
struct SumPair {
  float first = 0;
  float second = 0;

  BEVATRON_ANYWHERE SumPair operator+(const SumPair& other) const {
    return {first + other.first, second + other.second};
  }
};

/// What the warps of a team pass to each other through shared memory.
using TeamBoard = uint32_t[kLargestTeam / kWarp][kChunk];

/// A team of one warp, or of all warps of a block. `Lane` is the hardware: index(), team_size(),
/// swap(word, distance) within a warp, barrier() and board().
template <class Lane>
class WarpTeam {
 public:
  BEVATRON_ANYWHERE explicit WarpTeam(Lane lane) : lane_(lane) {}

  template <class Visit>
  BEVATRON_ANYWHERE void each(int64_t count, const Visit& visit) const {
    // A row has fewer than 2^31 chunks, and 32-bit counters save registers.
    const auto end = static_cast<int>(count);
    for (int i = lane_.index(); i < end; i += lane_.team_size()) visit(int64_t{i});
  }

  template <class Action>
  BEVATRON_ANYWHERE void once(const Action& action) const {
    if (lane_.index() == 0) action();
  }

  /// A lane visits at most one index, so one value stands for all.
  template <class T>
  struct Held {
    BEVATRON_ANYWHERE T& operator[](int64_t /*i*/) { return value; }

    T value{};
  };

  template <class Make>
  BEVATRON_ANYWHERE auto hold(int64_t count, const Make& make) const {
    Held<decltype(make(0))> held;
    if (lane_.index() < count) held.value = make(int64_t{lane_.index()});
    return held;
  }

  template <class T, class Term, class Combine>
  BEVATRON_ANYWHERE T reduce(int64_t count, const T& none, const Term& term,
                             const Combine& combine) const {
    constexpr int kWords = sizeof(T) / sizeof(uint32_t);
    static_assert(kWords <= kChunk, "the board has a chunk for each warp");
    using Bits = std::array<uint32_t, kWords>;

    T value = none;
    each(count, [&](int64_t i) { value = combine(value, term(i)); });
    BEVATRON_UNROLL
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      auto bits = std::bit_cast<Bits>(value);
      BEVATRON_UNROLL
      for (int w = 0; w < kWords; ++w) bits[w] = lane_.swap(bits[w], distance);
      // Both lanes put the lower one's value first, so they agree to the bit.
      const T other = std::bit_cast<T>(bits);
      const bool lower = (lane_.index() & distance) == 0;
      value = combine(lower ? T(value) : T(other), lower ? T(other) : T(value));
    }
    if (lane_.team_size() == kWarp) return value;

    auto bits = std::bit_cast<Bits>(value);
    lane_.barrier();  // Every lane has read what the last reduction left on the board.
    if (lane_.index() % kWarp == 0) {
      BEVATRON_UNROLL
      for (int w = 0; w < kWords; ++w) lane_.board()[lane_.index() / kWarp][w] = bits[w];
    }
    lane_.barrier();
    value = none;
    for (int warp = 0; warp < lane_.team_size() / kWarp; ++warp) {
      BEVATRON_UNROLL
      for (int w = 0; w < kWords; ++w) bits[w] = lane_.board()[warp][w];
      value = combine(value, std::bit_cast<T>(bits));
    }
    return value;
  }

 private:
  Lane lane_;
};

}  // namespace bevatron::cuda
