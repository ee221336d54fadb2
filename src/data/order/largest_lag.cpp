#include "data/order/largest_lag.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "data/order/largest_lag.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace bevatron::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::CappedTag<double, 8> kDoubles;
constexpr int64_t kMaxLanes = 8;
/// A key is a source times kPlaces, plus kShared if its team has others, plus a place in a list.
constexpr int64_t kShared = int64_t{1} << 25;
constexpr int64_t kPlaces = 2 * kShared;
constexpr double kNever = 0x1p100;

/// Teams side by side, with room for one vector more. The spare places never win.
struct Lineup {
  explicit Lineup(size_t teams)
      : weights(teams + kMaxLanes), counts(teams + kMaxLanes, kNever), keys(teams + kMaxLanes) {}

  std::vector<double> weights;
  std::vector<double> counts;  ///< Of the member whose turn is next.
  std::vector<double> keys;    ///< Of that member.
};

/// Lists the teams whose lag reaches `floor` by the time `end`, and returns their number.
int64_t find_rivals(const Lineup& all, int64_t teams, double end, double floor, double* rivals) {
  const auto lanes = static_cast<int64_t>(hn::Lanes(kDoubles));
  int64_t found = 0;
  for (int64_t at = 0; at < teams; at += lanes) {
    const auto places = hn::Add(hn::Iota(kDoubles, 0), hn::Set(kDoubles, static_cast<double>(at)));
    const auto lags =
        hn::Sub(hn::Mul(hn::LoadU(kDoubles, &all.weights[at]), hn::Set(kDoubles, end)),
                hn::LoadU(kDoubles, &all.counts[at]));
    const auto reaches = hn::Ge(lags, hn::Set(kDoubles, floor));
    found += static_cast<int64_t>(hn::CompressStore(places, reaches, kDoubles, rivals + found));
  }
  return found;
}

/// Gives the slots from `slot` to before `end` to the first `count` rivals, and returns where it
/// stopped: early if a winner's lag is below `floor`. `level` becomes the last winner's. A team of
/// one counts its turn within the vectors, which keeps the path from slot to slot short; for the
/// others, `pass_on(place)` does.
template <class PassOn>
int64_t play_window(Lineup& rivals, int64_t count, int64_t slot, int64_t end, double floor,
                    double& level, uint32_t* sources, const PassOn& pass_on) {
  const auto lanes = static_cast<int64_t>(hn::Lanes(kDoubles));
  const auto none = hn::Set(kDoubles, 0x1p60);
  const double* const weights = rivals.weights.data();
  const double* const keys = rivals.keys.data();
  double* const counts = rivals.counts.data();
  auto winner = none;
  for (;; ++slot) {
    const auto now = hn::Set(kDoubles, static_cast<double>(std::max<int64_t>(slot, 1)));
    auto largest = hn::Set(kDoubles, -kNever);
    for (int64_t at = 0; at < count; at += lanes) {
      const auto has_won = hn::Eq(hn::LoadU(kDoubles, keys + at), winner);
      const auto turns = hn::Add(hn::LoadU(kDoubles, counts + at),
                                 hn::IfThenElseZero(has_won, hn::Set(kDoubles, 1)));
      hn::StoreU(turns, kDoubles, counts + at);
      largest = hn::Max(largest, hn::Sub(hn::Mul(hn::LoadU(kDoubles, weights + at), now), turns));
    }
    largest = hn::MaxOfLanes(kDoubles, largest);
    if (slot == end || hn::GetLane(largest) < floor) return slot;
    level = hn::GetLane(largest);
    winner = none;
    for (int64_t at = 0; at < count; at += lanes) {
      const auto lags = hn::Sub(hn::Mul(hn::LoadU(kDoubles, weights + at), now),
                                hn::LoadU(kDoubles, counts + at));
      winner = hn::Min(winner,
                       hn::IfThenElse(hn::Eq(lags, largest), hn::LoadU(kDoubles, keys + at), none));
    }
    winner = hn::MinOfLanes(kDoubles, winner);
    const auto key = static_cast<int64_t>(hn::GetLane(winner));
    *sources++ = static_cast<uint32_t>(key / kPlaces);
    if ((key & kShared) != 0) {
      pass_on(key % kShared);
      winner = none;
    }
  }
}

/// Winners have much the same lag from slot to slot, so for a window of slots only the teams that
/// come near it compete. A winner above that floor has beaten the others too; below, it is lowered.
void play_teams(const std::vector<LargestLag::Team>& teams, const std::vector<int64_t>& counts,
                int64_t first, std::span<uint32_t> sources) {
  Lineup all(teams.size());
  std::vector<size_t> next(teams.size());
  for (size_t team = 0; team < teams.size(); ++team) {
    const auto& [weight, members] = teams[team];
    const auto member =
        std::ranges::min_element(members, {}, [&](uint32_t k) { return counts[k]; });
    next[team] = member - members.begin();
    all.weights[team] = weight;
    all.counts[team] = static_cast<double>(counts[*member]);
    all.keys[team] = static_cast<double>(*member * kPlaces + (members.size() > 1 ? kShared : 0));
  }
  const int64_t window = 8 + std::llround(std::sqrt(teams.size()) / 2);
  Lineup rivals(teams.size());
  std::vector<double> listed(teams.size() + 2 * kMaxLanes);
  const auto team_at = [&](int64_t place) { return static_cast<int64_t>(listed[place]); };
  const auto pass_on = [&](int64_t place) {
    const int64_t team = team_at(place);
    const std::vector<uint32_t>& members = teams[team].members;
    if (++next[team] == members.size()) {
      next[team] = 0;
      rivals.counts[place] += 1;
    }
    all.keys[team] = static_cast<double>(members[next[team]] * kPlaces + kShared);
    rivals.keys[place] = all.keys[team] + static_cast<double>(place);
  };
  double level = 0;
  double margin = 1 / static_cast<double>(teams.size());
  const int64_t last = first + std::ssize(sources);
  for (int64_t slot = first; slot < last;) {
    const int64_t end = std::min(slot + window, last);
    const double floor = level - margin;
    const int64_t count =
        find_rivals(all, std::ssize(teams), static_cast<double>(end), floor, listed.data());
    for (int64_t place = 0; place < count; ++place) {
      const int64_t team = team_at(place);
      rivals.weights[place] = all.weights[team];
      rivals.counts[place] = all.counts[team];
      rivals.keys[place] = all.keys[team] + static_cast<double>(place);
    }
    std::fill_n(&rivals.counts[count], kMaxLanes, kNever);
    slot = play_window(rivals, count, slot, end, floor, level, &sources[slot - first], pass_on);
    for (int64_t place = 0; place < count; ++place)
      all.counts[team_at(place)] = rivals.counts[place];
    margin = slot < end ? 1.5 * margin : std::max(0.95 * margin, 0x1p-20);
  }
}

}  // namespace bevatron::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bevatron {

HWY_EXPORT(play_teams);

LargestLag::LargestLag(const std::vector<double>& weights) {
  std::map<double, std::vector<uint32_t>> by_weight;
  for (uint32_t source = 0; source < weights.size(); ++source)
    by_weight[weights[source]].push_back(source);
  for (auto& [weight, members] : by_weight) teams_.push_back({weight, std::move(members)});
}

void LargestLag::play(const std::vector<int64_t>& counts, int64_t first,
                      std::span<uint32_t> sources) const {
  HWY_DYNAMIC_DISPATCH(play_teams)(teams_, counts, first, sources);
}

}  // namespace bevatron
#endif
