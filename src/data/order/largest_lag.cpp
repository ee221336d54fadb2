#include "data/order/largest_lag.h"

#include <algorithm>
#include <cmath>
#include <map>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "data/order/largest_lag.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace bevatron::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::CappedTag<double, 8> kDoubles;
constexpr int64_t kMaxLanes = 8;
/// A key is a source times this, plus a place in a list; a double holds that exactly.
constexpr int64_t kPlaces = int64_t{1} << 26;
constexpr double kNever = 0x1p100;

/// Teams side by side, with room for one vector more. The spare places never win.
struct Lineup {
  explicit Lineup(size_t teams)
      : weights(teams + kMaxLanes), counts(teams + kMaxLanes, kNever), keys(teams + kMaxLanes) {}

  auto lags(int64_t place, double now) const {
    return hn::Sub(hn::Mul(hn::LoadU(kDoubles, &weights[place]), hn::Set(kDoubles, now)),
                   hn::LoadU(kDoubles, &counts[place]));
  }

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
    const auto reaches = hn::Ge(all.lags(at, end), hn::Set(kDoubles, floor));
    found += static_cast<int64_t>(hn::CompressStore(places, reaches, kDoubles, rivals + found));
  }
  return found;
}

/// The largest lag of the first `count`, and the least key of those that have it.
std::pair<double, int64_t> find_winner(const Lineup& rivals, int64_t count, double now) {
  const auto lanes = static_cast<int64_t>(hn::Lanes(kDoubles));
  auto largest = rivals.lags(0, now);
  for (int64_t at = lanes; at < count; at += lanes)
    largest = hn::Max(largest, rivals.lags(at, now));
  largest = hn::MaxOfLanes(kDoubles, largest);
  const auto none = hn::Set(kDoubles, 0x1p60);
  auto least = none;
  for (int64_t at = 0; at < count; at += lanes) {
    least = hn::Min(least, hn::IfThenElse(hn::Eq(rivals.lags(at, now), largest),
                                          hn::LoadU(kDoubles, &rivals.keys[at]), none));
  }
  return {hn::GetLane(largest), static_cast<int64_t>(hn::GetLane(hn::MinOfLanes(kDoubles, least)))};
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
    all.keys[team] = static_cast<double>(*member * kPlaces);
  }
  const auto time_of = [&](int64_t slot) {
    return static_cast<double>(std::max<int64_t>(first + slot, 1));
  };
  const int64_t window = 16 + std::llround(std::sqrt(teams.size()));
  Lineup rivals(teams.size());
  std::vector<double> listed(teams.size() + 2 * kMaxLanes);
  double level = 0;
  double margin = 1 / static_cast<double>(teams.size());
  for (int64_t slot = 0; slot < std::ssize(sources);) {
    const int64_t end = std::min(slot + window, std::ssize(sources));
    const double floor = level - margin;
    const int64_t count = find_rivals(all, std::ssize(teams), time_of(end), floor, listed.data());
    const auto seat = [&](int64_t place) {
      const auto team = static_cast<size_t>(listed[place]);
      rivals.weights[place] = all.weights[team];
      rivals.counts[place] = all.counts[team];
      rivals.keys[place] = all.keys[team] + static_cast<double>(place);
    };
    for (int64_t place = 0; place < count; ++place) seat(place);
    std::fill_n(&rivals.counts[count], kMaxLanes, kNever);
    for (; slot < end; ++slot) {
      const auto [lag, key] = find_winner(rivals, count, time_of(slot));
      if (lag < floor) break;
      level = lag;
      sources[slot] = static_cast<uint32_t>(key / kPlaces);
      const auto team = static_cast<size_t>(listed[key % kPlaces]);
      const std::vector<uint32_t>& members = teams[team].members;
      if (++next[team] == members.size()) {
        next[team] = 0;
        all.counts[team] += 1;
      }
      if (members.size() > 1) all.keys[team] = static_cast<double>(members[next[team]] * kPlaces);
      seat(key % kPlaces);
    }
    margin = slot < end ? 2 * margin : std::max(0.9 * margin, 0x1p-20);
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
