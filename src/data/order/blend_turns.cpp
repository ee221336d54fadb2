#include "data/order/blend_turns.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

namespace bevatron {
namespace {

/// Longer blocks need less memory, here half a byte a slot, but more time to play one again.
constexpr int64_t kSlotsPerSource = 16;
constexpr int64_t kLeastBlock = 1024;

/// A knock-out tournament among the sources, by their lag. Lags grow linearly with time, so each
/// match knows until when its result must hold, and only then or after a turn is it played again.
/// Sources first meet those of like weight, whom they seldom overtake.
class LagTournament {
 public:
  /// For the slots from `first` to before `end`. `seating` lists the sources by weight.
  LagTournament(const std::vector<double>& weights, const std::vector<int64_t>& seating,
                const std::vector<int64_t>& counts, int64_t first, int64_t end)
      : seats_(std::bit_ceil(weights.size())),
        players_(seats_),
        matches_(2 * seats_),
        slot_(first),
        end_(static_cast<double>(end)) {
    for (size_t seat = 0; seat < seating.size(); ++seat) {
      const int64_t source = seating[seat];
      players_[seat] = {weights[source], static_cast<double>(counts[source]), source};
    }
    for (size_t seat = 0; seat < seats_; ++seat) matches_[seats_ + seat].winner = seat;
    for (size_t match = seats_ - 1; match > 0; --match) play(match);
  }

  BlendTurns::Turn next() {
    if (matches_[1].expiry <= now()) replay_expired(1);
    const size_t seat = matches_[1].winner;
    const BlendTurns::Turn turn{players_[seat].source, static_cast<int64_t>(players_[seat].count)};
    players_[seat].count += 1;
    ++slot_;
    Standing best = standing(seats_ + seat);
    for (size_t match = seats_ + seat; match > 1; match /= 2) {
      best = meet(best, standing(match ^ 1));
      matches_[match / 2] = best.match;
    }
    return turn;
  }

 private:
  /// By default an empty seat, which never wins.
  struct Player {
    double weight = 0;
    double count = 0x1p100;
    int64_t source = 0;
  };
  struct Match {
    size_t winner = 0;  ///< A seat.
    /// When this match, or one that leads to it, may first end otherwise.
    double expiry = std::numeric_limits<double>::infinity();
  };
  struct Standing {
    Match match;
    double lag;  ///< The winner's, now.
  };

  double now() const { return static_cast<double>(std::max<int64_t>(slot_, 1)); }

  Standing standing(size_t match) const {
    const Player& winner = players_[matches_[match].winner];
    return {matches_[match], winner.weight * now() - winner.count};
  }

  /// Who wins cannot be foreseen, so arithmetic picks the winner, and not a branch.
  Standing meet(const Standing& one, const Standing& other) const {
    const Player& first = players_[one.match.winner];
    const Player& second = players_[other.match.winner];
    const double lead = one.lag - other.lag;
    int64_t upset = lead < 0 ? 1 : 0;
    if (lead == 0) [[unlikely]] {
      upset = second.source < first.source ? 1 : 0;
    }
    // Well above what rounding can add to a lead, now and later. Equal weights round alike, so
    // between them even a tie lasts.
    const double rounding = 0x1p-49 * ((first.weight + second.weight) * end_ + 2);
    const double margin = first.weight == second.weight ? 1 : std::abs(lead) - rounding;
    const double closing = (second.weight - first.weight) * static_cast<double>(1 - 2 * upset);
    const double expiry = now() + margin / std::max(closing, 0x1p-100);
    return {{one.match.winner + (other.match.winner - one.match.winner) * upset,
             std::min(one.match.expiry, std::min(other.match.expiry, expiry))},
            std::max(one.lag, other.lag)};
  }

  void play(size_t match) {
    matches_[match] = meet(standing(2 * match), standing(2 * match + 1)).match;
  }

  void replay_expired(size_t match) {
    for (const size_t earlier : {2 * match, 2 * match + 1}) {
      if (matches_[earlier].expiry <= now()) replay_expired(earlier);
    }
    play(match);
  }

  size_t seats_;
  std::vector<Player> players_;
  /// The final is 1, and the winners of 2n and 2n + 1 meet in n. The last half are the seats.
  std::vector<Match> matches_;
  int64_t slot_;
  double end_;
};

}  // namespace

BlendTurns::BlendTurns(Setup setup)
    : weights_(std::move(setup.weights)),
      by_weight_(weights_.size()),
      keeps_sources_(setup.shuffled && weights_.size() <= UINT16_MAX),
      block_slots_(std::max(kLeastBlock, kSlotsPerSource * std::ssize(weights_))),
      milestone_blocks_(std::max<int64_t>(setup.milestone_slots / block_slots_, 1)),
      cache_(std::move(setup.cache)),
      counts_{{0, std::vector<int64_t>(weights_.size())}},
      turns_(block_slots_) {
  std::iota(by_weight_.begin(), by_weight_.end(), 0);
  std::ranges::sort(by_weight_, {}, [&](int64_t source) { return weights_[source]; });
}

BlendTurns::Turn BlendTurns::at(int64_t slot) const {
  const std::scoped_lock lock(mutex_);
  const int64_t block = slot / block_slots_;
  const int64_t place = slot % block_slots_;
  if (const auto kept = sources_.find(block); kept != sources_.end()) {
    const uint16_t source = kept->second[place];
    return {source, counts_.at(block)[source] +
                        std::ranges::count(std::span(kept->second).first(place), source)};
  }
  load(block);
  return turns_[place];
}

std::vector<int64_t> BlendTurns::counts_before(int64_t end) const {
  const std::scoped_lock lock(mutex_);
  load(end / block_slots_);
  std::vector<int64_t> counts = counts_.at(loaded_);
  for (int64_t k = 0; k < end % block_slots_; ++k) ++counts[turns_[k].source];
  return counts;
}

void BlendTurns::load(int64_t block) const {
  if (loaded_ == block) return;
  pass_milestone(block - block % milestone_blocks_);
  for (int64_t next = std::prev(counts_.upper_bound(block))->first; next <= block; ++next) {
    play(next);
  }
}

void BlendTurns::pass_milestone(int64_t block) const {
  if (milestones_.contains(block)) return;
  const std::string key =
      fmt::format("blend: {} weights {:016x}, counts before slot {}", weights_.size(),
                  fingerprint(std::as_bytes(std::span(weights_))), block * block_slots_);
  const IndexTable table =
      cache_.get(key, 2 * std::ssize(weights_), [&](std::span<uint32_t> words) {
        load(block - 1);
        std::memcpy(words.data(), counts_.at(block).data(), words.size_bytes());
      });
  std::vector<int64_t>& counts = counts_[block];
  counts.resize(weights_.size());
  std::memcpy(counts.data(), table.words.data(), table.words.size_bytes());
  milestones_.insert(block);
}

void BlendTurns::play(int64_t block) const {
  std::vector<int64_t> counts = counts_.at(block);
  LagTournament tournament(weights_, by_weight_, counts, block * block_slots_,
                           (block + 1) * block_slots_);
  for (Turn& turn : turns_) {
    turn = tournament.next();
    ++counts[turn.source];
  }
  loaded_ = block;
  counts_.try_emplace(block + 1, std::move(counts));
  if (!keeps_sources_) return;
  std::vector<uint16_t>& sources = sources_[block];
  sources.resize(block_slots_);
  std::ranges::transform(turns_, sources.begin(),
                         [](const Turn& turn) { return static_cast<uint16_t>(turn.source); });
}

}  // namespace bevatron
